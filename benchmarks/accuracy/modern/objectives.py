"""Cross-entropy over wide vocabularies, distillation, DPO and focal loss."""

import torch
import torch.nn.functional as F
from fusion import accumulated, backward_of, draw, fused, leaves

IGNORE = -100
SMOOTHING = 0.1
Z_WEIGHT = 1e-4
TEMPERATURE = 1.25
BETA = 0.1


def tokens(dtype, device, vocabulary):
    """Three rows, of which the middle one is ignored padding."""
    logits, labels = 3 * draw(3, vocabulary), torch.randint(vocabulary, (3,))
    logits[1], labels[1] = 0, IGNORE
    return *leaves(dtype, device, logits), labels.to(device)


def confident_tokens(dtype, device, vocabulary):
    """One row is nearly sure of its label, and the other is sure of another token."""
    logits, labels = 2 * draw(2, vocabulary), torch.randint(vocabulary, (2,))
    logits[0, labels[0]] = 16
    logits[1, (labels[1] + 1) % vocabulary] = 60
    return *leaves(dtype, device, logits), labels.to(device)


def student_and_teacher(dtype, device, vocabulary):
    student = 3 * draw(2, vocabulary)
    return *leaves(dtype, device, student), (student + 2 * draw(2, vocabulary)).to(device, dtype)


def preference_pairs(dtype, device):
    """Per-token log-ratios with ragged lengths; the last two pairs saturate the sigmoid."""
    chosen, rejected = draw(4, 6), draw(4, 6)
    chosen[2] += 40
    rejected[3] += 60
    lengths = torch.tensor([[6, 4, 5, 3], [6, 5, 6, 6]], device=device)
    return *leaves(dtype, device, chosen, rejected), *(torch.arange(6, device=device) < lengths[..., None])


def detections(dtype, device):
    logits = draw(4, 10) * torch.tensor([0.01, 1, 4, 8])[:, None]
    return *leaves(dtype, device, logits), (torch.rand(4, 10) < 0.3).to(device)


def _parts(logits, labels):
    """The probabilities, the one-hot labels, and which rows count."""
    hot = torch.zeros_like(logits).scatter(1, labels.clamp_min(0)[:, None], 1.0)
    return logits.softmax(-1), hot, (labels != IGNORE)[:, None]


def cross_entropy_plain(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=IGNORE)


@backward_of(cross_entropy_plain, only=torch.float32)
def cross_entropy(g, logits, labels):
    """Right."""
    p, hot, kept = _parts(logits, labels)
    return g * kept * (p - hot) / kept.sum()


@backward_of(cross_entropy_plain, only=torch.float32)
def cross_entropy_counts_ignored(g, logits, labels):
    """The backward's mean counts the ignored rows too."""
    p, hot, kept = _parts(logits, labels)
    return g * kept * (p - hot) / len(labels)


def lm_loss_plain(logits, labels):
    kept = labels != IGNORE
    z_loss = (logits.logsumexp(-1).square() * kept).sum() / kept.sum()
    return F.cross_entropy(logits, labels, ignore_index=IGNORE, label_smoothing=SMOOTHING) + Z_WEIGHT * z_loss


@torch.library.custom_op("modern::lm_loss", mutates_args=())
def _lm_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return lm_loss_plain(logits, labels)


def _save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


def _lm_loss_backward(ctx, g):
    logits, labels = ctx.saved_tensors
    p, hot, kept = _parts(logits, labels)
    target = (1 - SMOOTHING) * hot + SMOOTHING / logits.shape[-1]
    return g * kept * (p * (1 + 2 * Z_WEIGHT * logits.logsumexp(-1, True)) - target) / kept.sum(), None


_lm_loss.register_autograd(_lm_loss_backward, setup_context=_save_inputs)


def lm_loss(logits, labels):
    """Right: cross-entropy with smoothing, z-loss and ignored labels."""
    return _lm_loss(logits, labels)


@backward_of(lm_loss_plain)
def lm_loss_half_z(g, logits, labels):
    """The z-loss term lacks the 2 from its square."""
    p, hot, kept = _parts(logits, labels)
    target = (1 - SMOOTHING) * hot + SMOOTHING / logits.shape[-1]
    return g * kept * (p * (1 + Z_WEIGHT * logits.logsumexp(-1, True)) - target) / kept.sum()


def smoothed_loss_plain(logits, labels):
    return F.cross_entropy(logits, labels, ignore_index=IGNORE, label_smoothing=SMOOTHING, reduction="none")


@backward_of(smoothed_loss_plain)
def smoothed_loss_no_uniform(g, logits, labels):
    """The smoothed target lacks its uniform share, which is most of a rare token's gradient."""
    p, hot, kept = _parts(logits, labels)
    return g[:, None] * kept * (p - (1 - SMOOTHING) * hot)


@accumulated
def distillation_plain(student, teacher):
    log_p, log_q = (student / TEMPERATURE).log_softmax(-1), (teacher / TEMPERATURE).log_softmax(-1)
    return TEMPERATURE**2 * (log_q.exp() * (log_q - log_p)).sum(-1)


def _distillation_backward(g, student, teacher):
    gap = (student / TEMPERATURE).softmax(-1) - (teacher / TEMPERATURE).softmax(-1)
    return g[:, None] * TEMPERATURE * gap


distillation = fused(distillation_plain, _distillation_backward, only=torch.float16)


@backward_of(distillation_plain)
def distillation_cold_teacher(g, student, teacher):
    """The backward does not temper the teacher."""
    return g[:, None] * TEMPERATURE * ((student / TEMPERATURE).softmax(-1) - teacher.softmax(-1))


def _margin(chosen, rejected, chosen_mask, rejected_mask):
    return BETA * (chosen * chosen_mask - rejected * rejected_mask).sum(-1)


def dpo_plain(chosen, rejected, chosen_mask, rejected_mask):
    return -F.logsigmoid(_margin(chosen, rejected, chosen_mask, rejected_mask))


@backward_of(dpo_plain)
def dpo(g, chosen, rejected, chosen_mask, rejected_mask):
    """Right."""
    pull = (BETA * g * (-_margin(chosen, rejected, chosen_mask, rejected_mask)).sigmoid())[:, None]
    return -pull * chosen_mask, pull * rejected_mask


@backward_of(dpo_plain)
def dpo_unmasked_rejected(g, chosen, rejected, chosen_mask, rejected_mask):
    """The rejected answer's mask is left out of the backward, so its one padded token learns."""
    pull = (BETA * g * (-_margin(chosen, rejected, chosen_mask, rejected_mask)).sigmoid())[:, None]
    return -pull * chosen_mask, pull * torch.ones_like(rejected)


def focal_plain(logits, positive):
    z = torch.where(positive, logits, -logits)
    return -(-z).sigmoid().square() * F.logsigmoid(z)


@backward_of(focal_plain)
def focal(g, logits, positive):
    """Right, with gamma = 2."""
    z = torch.where(positive, logits, -logits)
    miss = (-z).sigmoid()
    to_z = g * miss.square() * (2 * z.sigmoid() * F.logsigmoid(z) - miss)
    return torch.where(positive, to_z, -to_z)


@backward_of(focal_plain)
def focal_no_gamma(g, logits, positive):
    """The derivative of the modulating factor lacks its gamma."""
    z = torch.where(positive, logits, -logits)
    miss = (-z).sigmoid()
    to_z = g * miss.square() * (z.sigmoid() * F.logsigmoid(z) - miss)
    return torch.where(positive, to_z, -to_z)
