"""Losses over a vocabulary, and embeddings."""

import torch
import torch.nn.functional as F
from emulation import blocks, load, overwrite, rounded, store

IGNORED = -100
Z_LOSS = 1e-4


def _labels(rows, classes, device):
    labels = torch.randint(classes, (rows,))
    labels[torch.randperm(rows)[: max(1, rows // 80)]] = IGNORED
    return labels.to(device)


def logits_and_labels(dtype, device, rows, classes):
    return (2 * torch.randn(rows, classes)).to(device, dtype).requires_grad_(), _labels(rows, classes, device)


def hidden_head_and_labels(dtype, device, rows, width, classes):
    hidden, head = torch.randn(rows, width), 2 * torch.randn(classes, width) / width**0.5
    return *(t.to(device, dtype).requires_grad_() for t in (hidden, head)), _labels(rows, classes, device)


def tokens_and_table(dtype, device, count, classes):
    """Tokens follow Zipf's law, so a few rows of the table are used very often."""
    tokens = torch.multinomial(1 / torch.arange(1.0, classes + 1), count, replacement=True)
    return tokens.to(device), torch.randn(classes, 32).to(device, dtype).requires_grad_()


def z_loss_plain(logits, labels):
    penalty = logits.logsumexp(-1)[labels != IGNORED].square().mean()
    return F.cross_entropy(logits, labels) + Z_LOSS * penalty


def linear_cross_entropy_plain(hidden, head, labels):
    return F.cross_entropy(F.linear(hidden, head).float(), labels)


def distillation_plain(student, teacher, temperature):
    student, teacher = (F.log_softmax(logits / temperature, -1) for logits in (student, teacher))
    return F.kl_div(student, teacher, reduction="none", log_target=True).sum(-1)


def embedding_upcast(tokens, table):
    return table.float()[tokens].to(table.dtype)


def _summed_loss(logits, labels):
    """Returns the loss summed over the rows that count, and its gradient."""
    counted, chosen = (labels != IGNORED)[:, None], labels.clamp(min=0)[:, None]
    log_p = logits - logits.logsumexp(-1, keepdim=True)
    gradient = log_p.exp().scatter_add(1, chosen, -torch.ones_like(log_p[:, :1]))
    return -(log_p.gather(1, chosen) * counted).sum(), gradient * counted


def _cross_entropy_forward(ctx, logits, labels, gradient_divisor):
    loss, gradient = _summed_loss(logits.float(), labels)
    ctx.save_for_backward(overwrite(logits.detach(), gradient / gradient_divisor))
    return (loss / (labels != IGNORED).sum()).to(logits.dtype)


class CrossEntropy(torch.autograd.Function):
    """Forward leaves the gradient in the logits' memory, and backward scales it there."""

    @staticmethod
    def forward(ctx, logits, labels):
        return _cross_entropy_forward(ctx, logits, labels, (labels != IGNORED).sum())

    @staticmethod
    def backward(ctx, grad):
        (gradient,) = ctx.saved_tensors
        return overwrite(gradient, gradient.float() * grad.float()), None


class CrossEntropyAllRows(CrossEntropy):
    """Wrong: the gradient is averaged over the ignored rows too."""

    @staticmethod
    def forward(ctx, logits, labels):
        return _cross_entropy_forward(ctx, logits, labels, len(labels))


class ZLossValueOnly(torch.autograd.Function):
    """Wrong: the penalty on the log-sum-exp is in the loss, and not in its gradient."""

    @staticmethod
    def forward(ctx, logits, labels):
        counted = labels != IGNORED
        loss, gradient = _summed_loss(logits.float(), labels)
        penalty = (logits.float().logsumexp(-1).square() * counted).sum()
        ctx.save_for_backward(gradient / counted.sum())
        return ((loss + Z_LOSS * penalty) / counted.sum()).to(logits.dtype)

    @staticmethod
    def backward(ctx, grad):
        (gradient,) = ctx.saved_tensors
        return (gradient * grad.float()).to(grad.dtype), None


class LinearCrossEntropy(torch.autograd.Function):
    """Never holds all the logits. The head's gradient is rounded after each of four chunks."""

    @staticmethod
    def forward(ctx, hidden, head, labels):
        count, total = (labels != IGNORED).sum(), 0
        to_hidden, to_head = torch.empty_like(hidden), torch.zeros_like(head)
        h, w = load(hidden, head)
        for rows in blocks(len(h), -(-len(h) // 4)):
            loss, to_logits = _summed_loss(rounded(h[rows] @ w.T, hidden), labels[rows])
            to_logits = rounded(to_logits / count, hidden)
            total = total + loss
            to_hidden[rows] = to_logits @ w
            to_head += to_logits.T @ h[rows]
        ctx.save_for_backward(to_hidden, to_head)
        return total / count

    @staticmethod
    def backward(ctx, grad):
        to_hidden, to_head = ctx.saved_tensors
        return *store(to_head, to_hidden.float() * grad, to_head.float() * grad), None


def _log2_softmax(logits, temperature):
    scaled = logits.float() * (1.4426950408889634 / temperature)
    scaled = scaled - scaled.amax(-1, keepdim=True)
    total = sum(block.exp2().sum(-1, keepdim=True) for block in scaled.split(64, -1))
    return scaled - total.log2()


class Distillation(torch.autograd.Function):
    """Works in base 2, as the hardware's exponential does, and sums block by block."""

    @staticmethod
    def forward(ctx, student, teacher, temperature):
        log_q, log_p = _log2_softmax(student, temperature), _log2_softmax(teacher, temperature)
        ctx.save_for_backward((log_q.exp2() - log_p.exp2()) / temperature)
        return (0.6931471805599453 * (log_p.exp2() * (log_p - log_q)).sum(-1)).to(student.dtype)

    @staticmethod
    def backward(ctx, grad):
        (gradient,) = ctx.saved_tensors
        return (gradient * grad.float()[:, None]).to(grad.dtype), None, None


class Embedding(torch.autograd.Function):
    """Sums in float32, and so is closer to the truth than torch's own on the CPU."""

    @staticmethod
    def forward(ctx, tokens, table):
        ctx.save_for_backward(tokens)
        ctx.shape = table.shape
        return table[tokens]

    @staticmethod
    def backward(ctx, grad):
        (tokens,) = ctx.saved_tensors
        g = grad.float()
        return None, g.new_zeros(ctx.shape).index_add_(0, tokens, g).to(grad.dtype)


class EmbeddingNarrowAtomics(Embedding):
    """Wrong: each use is added straight into the 16-bit gradient, which loses digits for frequent tokens."""

    @staticmethod
    def backward(ctx, grad):
        (tokens,) = ctx.saved_tensors
        to_table = grad.new_zeros(ctx.shape)
        ordered, order = tokens.sort(stable=True)
        turn = torch.arange(len(tokens), device=tokens.device) - torch.searchsorted(ordered, ordered)
        for uses in order[turn.argsort(stable=True)].split(turn.bincount().tolist()):
            to_table[tokens[uses]] += grad[uses]
        return None, to_table
