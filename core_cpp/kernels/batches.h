// The loop around every kernel: it cuts a run into whole batches that line up with the random
// stream's blocks, so that no kernel deals with heads or tails.
#pragma once

#include "kernels/random.h"
#include "kernels/rounding.h"

namespace lowbit::LOWBIT_ISA {

constexpr size_t kCacheLine = 64;
constexpr size_t kPrefetchBytes = 2048;
// Stores past the caches go in bursts: some processors are three times slower when they trickle.
constexpr size_t kBurstBytes = 1024;

template <class T>
LOWBIT_INLINE void prefetch_batch_ahead(const T* batch) {
  for (size_t at = 0; at < kBatch * sizeof(T); at += kCacheLine) {
    const uintptr_t ahead = reinterpret_cast<uintptr_t>(batch) + kPrefetchBytes + at;
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
  }
}

// `body` is a copy, which the compiler knows that no store can change.
template <class In, class Out, class Body>
__attribute__((noinline, flatten)) void run_batches(Body body, const In* in, Out* out,
                                                    size_t batches, uint64_t index,
                                                    bool bypass_cache) {
  constexpr size_t kBurst = (kBurstBytes - 1) / (kBatch * sizeof(Out)) + 1;
  alignas(kVectorBytes) Out staged[kBurst * kBatch];
  for (size_t now; batches > 0; batches -= now, out += now * kBatch) {
    now = batches < kBurst ? batches : kBurst;
    Out* const to = bypass_cache ? staged : out;
    for (size_t i = 0; i < now; ++i, in += kBatch, index += kBatch) {
      prefetch_batch_ahead(in);
      if (!bypass_cache) prefetch_batch_ahead(out + i * kBatch);
      body(in, to + i * kBatch, index);
    }
    for (size_t at = 0; bypass_cache && at < now * kBatch; at += kVectorBytes / sizeof(Out)) {
      stream(out + at, load<U8>(reinterpret_cast<const uint8_t*>(staged + at)));
    }
  }
  if (bypass_cache) finish_streaming();
}

// Calls body(const In*, Out*, index of the batch's first element) for batches that cover the run.
template <class In, class Out, class Body>
void for_each_batch(Run run, uint64_t index, const Body& body) {
  auto* in = static_cast<const In*>(run.in);
  auto* out = static_cast<Out*>(run.out);
  for (size_t left = run.count, done; left > 0; left -= done) {
    const size_t skip = index % kBlock;
    if (skip == 0 && left >= kBatch) {
      done = left - left % kBatch;
      const bool aligned = reinterpret_cast<uintptr_t>(out) % kVectorBytes == 0;
      run_batches(body, in, out, done / kBatch, index, run.bypass_cache && aligned);
    } else {
      done = left < kBatch - skip ? left : kBatch - skip;
      In padded_in[kBatch] = {};
      Out padded_out[kBatch];
      std::memcpy(padded_in + skip, static_cast<const void*>(in), done * sizeof(In));
      run_batches(body, padded_in, padded_out, 1, index - skip, false);
      std::memcpy(static_cast<void*>(out), padded_out + skip, done * sizeof(Out));
    }
    in += done;
    out += done;
    index += done;
  }
}

}  // namespace lowbit::LOWBIT_ISA
