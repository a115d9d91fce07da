"""Times a training step alone, under anomaly mode and under `scan`. Exits with 1 if scan's is the slowest."""

import re
import statistics
import subprocess
import sys
import time

STEPS = 40
WIDTHS = (32, 256)  # the narrow model's time is all overhead
SCAN = ["-m", "gradcheck_cli", "scan", f"--steps={STEPS}"]


def train(width, anomaly):
    import torch

    class Swish(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x.sigmoid()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            return grad * x.sigmoid() * (1 + x * (-x).sigmoid())

    torch.manual_seed(0)
    torch.set_num_threads(1)  # whose own CPU time a busy machine does not disturb
    torch.set_anomaly_enabled(anomaly)
    layer = torch.nn.TransformerEncoderLayer(width, 4, 2 * width, activation=Swish.apply, batch_first=True)
    model = torch.nn.TransformerEncoder(layer, 4, enable_nested_tensor=False)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(STEPS):
        x, started = torch.randn(8, 32, width), time.thread_time()
        (model(x) - x.roll(1, 1)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step took {time.thread_time() - started}", file=sys.stderr)


def median_step(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, check=True)
    return statistics.median(map(float, re.findall(r"step took (\S+)", done.stderr)))


def main():
    print("| Width | Alone, ms | Anomaly mode | scan |\n|---|---|---|---|")
    is_slowest = False
    for width in WIDTHS:
        script = __file__, str(width)
        alone, anomaly, scan = (
            median_step(*script),
            median_step(*script, "anomaly"),
            median_step(*SCAN, *script),
        )
        print(f"| {width} | {1000 * alone:.1f} | {anomaly / alone:.2f}× | {scan / alone:.2f}× |")
        is_slowest |= scan >= anomaly
    return int(is_slowest)


if __name__ == "__main__":
    sys.exit(train(int(sys.argv[1]), "anomaly" in sys.argv) if sys.argv[1:] else main())
