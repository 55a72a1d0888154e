// The CUDA kernels, with a pool that goes wrong in the way that SABOTAGE names.
#include <csignal>
#include <string>

#define seqops_cuda_pool sound_pool
#include "cuda.cu"
#undef seqops_cuda_pool

SEQOPS_EXPORT int seqops_cuda_pool(const seqops::Pool* call, const seqops::Context* context) {
  const std::string sabotage = getenv("SABOTAGE") ? getenv("SABOTAGE") : "";
  if (sabotage == "crash" && call->mode == seqops::kSum) raise(SIGSEGV);
  seqops::Pool changed = *call;
  if (sabotage == "wrong" && call->mode == seqops::kMean) changed.mode = seqops::kSqrt;
  return sound_pool(&changed, context);
}
