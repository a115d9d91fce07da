/* One file serves as a ctypes library and as an extension module. */
#include <Python.h>

void square_backward(const double *x, const double *grad, double *out, long count, long reads) {
    for (long i = 0; i < count; i++) out[i] = 2 * x[i] * grad[i];
    for (long i = 0; i < reads; i++) (void)((const volatile double *)x)[i];
}

static PyObject *backward(PyObject *module, PyObject *args) {
    long x, grad, out, count, reads;
    if (!PyArg_ParseTuple(args, "lllll", &x, &grad, &out, &count, &reads)) return NULL;
    square_backward((double *)x, (double *)grad, (double *)out, count, reads);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {{"backward", backward, METH_VARARGS, NULL}, {NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "square", NULL, -1, methods};

PyMODINIT_FUNC PyInit_square(void) { return PyModule_Create(&definition); }

/* State that no pickle carries: a table of slopes, reached by a small index or by an address. */
static double *table[2], slopes[2];

long open_slope(void) { slopes[1] = 2; table[1] = malloc(sizeof(double)); *table[1] = 2; return 1; }

long by_index(long index) { return slopes[index]; }

long by_pointer(long index) { return *table[index]; }
