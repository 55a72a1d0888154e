"""`python -m benchmarks.short`: a few ops and models beside their stock forms."""

from benchmarks import measure, models, report, sequences
from benchmarks.workloads import CPU_SHAPES, GPU_SHAPES, Workload


def main() -> None:
    gpu = measure.framework.GPU
    shape = (GPU_SHAPES if gpu else CPU_SHAPES)["small"]
    workloads = [Workload(op, shape, "float32") for op in ("mask", "reverse", "last", "pool")]
    print(f"{measure.setting()}. The ops run on {shape}.\n")
    print(report.table([sequences.compare(x, "small", True, False) for x in workloads]), flush=True)
    names = ["encoder-128", "bilstm"] if gpu else ["lstm-64"]
    print(f"\n{models.table(list(models.rows(names, 128 if gpu else None)))}")


if __name__ == "__main__":
    main()
