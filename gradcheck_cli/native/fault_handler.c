// Describes a fatal signal on stderr, then hands it to the handler that was there before.
// faults.py reads the lines.
#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#include <dlfcn.h>
#include <execinfo.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define MOST_FRAMES 32

static const int fatal[] = {SIGSEGV, SIGBUS, SIGILL, SIGFPE, SIGABRT};
static struct sigaction previous[NSIG];
static int installed, first_signal;
static pthread_t reporter;

// dprintf allocates, and the signal may have come from inside a malloc that holds its lock.
static void say(const char *format, ...) {
    char line[2048];
    va_list values;
    va_start(values, format);
    vsnprintf(line, sizeof line, format, values);
    va_end(values);
    if (write(2, line, strlen(line)) < 0) return;
}

static void print_frame(uintptr_t pc) {
    Dl_info library;
    if (dladdr((void *)pc, &library) && library.dli_fname)
        say("gradcheck-doctor frame %lx %s %s\n", (unsigned long)(pc - (uintptr_t)library.dli_fbase),
            library.dli_sname ? library.dli_sname : "-", library.dli_fname);
}

static void die_of(int number) {
    sigset_t none;
    sigemptyset(&none);
    signal(number, SIG_DFL);
    sigprocmask(SIG_SETMASK, &none, NULL);
    raise(number);
}

static void on_fault(int number, siginfo_t *info, void *context) {
    // Several threads may fault at once. The first one reports and ends the process.
    int unclaimed = 0;
    if (!__atomic_compare_exchange_n(&first_signal, &unclaimed, number, 0, __ATOMIC_SEQ_CST, __ATOMIC_SEQ_CST)) {
        // On a damaged heap the report itself can fault, as Python's traceback does.
        if (pthread_equal(reporter, pthread_self())) die_of(first_signal);
        for (;;) pause();
    }
    reporter = pthread_self();

    const char *access = "-";
    uintptr_t pc = 0;
    uint64_t instruction = 0;
#if defined(__linux__) && defined(__x86_64__)
    const greg_t *registers = ((ucontext_t *)context)->uc_mcontext.gregs;
    enum { PROTECTION_FAULT = 13, PAGE_FAULT = 14, WRITE_BIT = 2 };
    pc = registers[REG_RIP];
    if (number == SIGSEGV && registers[REG_TRAPNO] == PAGE_FAULT)
        access = registers[REG_ERR] & WRITE_BIT ? "write" : "read";
    // A protection fault has no address. Only the instruction tells a misaligned access from a wild one.
    if (number == SIGSEGV && registers[REG_TRAPNO] == PROTECTION_FAULT)
        for (int i = 0; i < 8; i++) instruction = instruction << 8 | ((const uint8_t *)pc)[i];
#elif defined(__linux__) && defined(__aarch64__)
    pc = ((ucontext_t *)context)->uc_mcontext.pc;
#endif
    const int has_address = (number == SIGSEGV || number == SIGBUS) && info->si_code > 0 && !instruction;
    say("\ngradcheck-doctor fault %s ", access);
    if (has_address) say("%lx", (unsigned long)info->si_addr);
    say(" %016llx\n", (unsigned long long)instruction);

    // The first two frames are this handler and the signal's trampoline. A return address lies after its call.
    void *frames[MOST_FRAMES];
    const int count = backtrace(frames, MOST_FRAMES);
    for (int i = 2; i < count; i++) print_frame((uintptr_t)frames[i] - ((uintptr_t)frames[i] != pc));

    sigaction(number, &previous[number], NULL);
    raise(number);
}

#ifdef __cplusplus
extern "C"
#endif
void report_faults(void) {
    if (installed++) return;
    void *frame;
    backtrace(&frame, 1);  // its first call loads a library, which a handler must not do
    struct sigaction action = {0};
    action.sa_sigaction = on_fault;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    for (unsigned i = 0; i < sizeof fatal / sizeof *fatal; i++)
        sigaction(fatal[i], &action, &previous[fatal[i]]);
}
