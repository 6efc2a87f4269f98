#!/usr/bin/env python
"""The peak bytes of a GPU's tensors in a CST step of one micro-batch, found on a fake GPU (see fake_cuda/).

The count covers weights, gradients, optimiser state and activations. It leaves out the CUDA context, cuDNN's workspace
and what the allocator caches.
"""

import fake_cuda


def main() -> None:
    gpu = fake_cuda.install(count_memory=True)
    from step import workload_of, workload_parser
    from workload import product_step

    parser = workload_parser(__doc__)
    parser.set_defaults(size=(800, 1333), batch=4)
    parser.add_argument("--precision", choices=("bf16", "fp16", "fp32"), default="bf16")
    args = parser.parse_args()
    gpu.capability = {"bf16": 8, "fp16": 7, "fp32": 6}[args.precision], 0
    step = product_step(workload_of(args), pairs=2)
    before = gpu.bytes
    step()
    print(f"Before the step: {before / 2**30:.2f} GiB. Peak: {gpu.peak_bytes / 2**30:.2f} GiB.")


if __name__ == "__main__":
    main()
