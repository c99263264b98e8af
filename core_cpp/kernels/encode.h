// Chooses an encoder for a run, and feeds it input and random bits.
#pragma once

#include "kernels/batches.h"
#include "kernels/encode_bytes.h"
#include "kernels/encode_narrow.h"
#include "kernels/encode_wide.h"

namespace lowbit::LOWBIT_ISA {

// Encodes the elements [begin, end) of one batch.
template <class F, Threshold kThreshold, Known kKnown, class Code>
LOWBIT_INLINE void encode_span(const WideEncoder<Wide<F>, kThreshold, kKnown>& encoder,
                               const typename F::Bits* in, Code* out, const RandomBatch& random,
                               size_t begin, size_t end) {
  using V = Vector<typename Wide<F>::Bits>;
  for (size_t at = begin; at < end; at += kLanes<V>) {
    const V bits = kThreshold == Threshold::kRandom ? random.bits<V>(at) : V{};
    store(out + at, encoder(load_wide<F>(in + at), bits));
  }
}

template <class F, Threshold kThreshold, class Code, Known kKnown>
void encode_wide(const Encoding& encoding, Run run, Stream stream) {
  using Bits = typename F::Bits;
  const WideEncoder<Wide<F>, kThreshold, kKnown> encoder(encoding);
  const RandomBytes random(stream.key);
  for_each_batch<Bits, Code>(run, stream.index, [=](const Bits* in, Code* out, uint64_t index) {
    RandomBatch batch;
    if constexpr (kThreshold == Threshold::kRandom) batch.fill(random, index);
    encode_span<F>(encoder, in, out, batch, 0, kBatch);
  });
}

// Encodes a batch with an `Encoder` that needs only R's high bytes, and draws those of the next
// batch meanwhile. What that leaves undecided goes to the wide encoder. All batches lie in one era.
template <class F, Threshold kThreshold, class Encoder, bool kPlainSign>
class NarrowBatches {
 public:
  NarrowBatches(const Encoding& encoding, const WideEncoder<Float32, kThreshold>& wide,
                Stream stream)
      : narrow_(encoding), random_(stream.key), wide_(wide), era_(stream.index / kEra) {}

  LOWBIT_INLINE void operator()(const uint16_t* in, uint8_t* out, uint64_t index) {
    if (kStochastic && __builtin_expect(index != drawn_, 0)) {
      random_.fill(batch_.high, index, kHighBytes);
    }
    drawn_ = index + kBatch;
    RandomBytes::Draft next = random_.start_within(era_, drawn_, kHighBytes);
    U16 undecided[4] = {};
    quarter<0>(in, out, next, undecided[0]);
    quarter<1>(in, out, next, undecided[1]);
    quarter<2>(in, out, next, undecided[2]);
    quarter<3>(in, out, next, undecided[3]);
    const U16 all = undecided[0] | undecided[1] | undecided[2] | undecided[3];
    if (__builtin_expect(any(all & Encoder::kUndecided), 0)) {
      if constexpr (kStochastic) random_.fill(batch_.low, index, kLowBytes);
      for (size_t i = 0, at = 0; at < kBatch; ++i, at += kVectorBytes) {
        if (!any(undecided[i] & Encoder::kUndecided)) continue;
        encode_span<F>(wide_, in, out, batch_, at, at + kVectorBytes);
      }
    }
    if constexpr (kStochastic) random_.finish(next, batch_.high);
  }

 private:
  static constexpr bool kStochastic = kThreshold == Threshold::kRandom;

  template <int kQuarter>
  LOWBIT_INLINE void quarter(const uint16_t* in, uint8_t* out, RandomBytes::Draft& next,
                             U16& undecided) const {
    constexpr size_t kAt = kQuarter * kVectorBytes;
    if constexpr (kStochastic) {
      random_.advance<kQuarter>(next);
    }
    store(out + kAt, narrow_.template encode<kPlainSign>(in + kAt, batch_.high + kAt, undecided));
  }

  Encoder narrow_;
  RandomBytes random_;
  RandomBatch batch_;
  const WideEncoder<Float32, kThreshold>& wide_;
  uint32_t era_;
  uint64_t drawn_ = 1;  // The batch whose high bytes are at hand. None starts at 1.
};

template <class F, Threshold kThreshold, class Encoder>
void encode_narrow(const Encoding& encoding, Run run, Stream stream) {
  if (const size_t left = kEra - stream.index % kEra; left < run.count) {
    encode_narrow<F, kThreshold, Encoder>(encoding, {run.in, run.out, left, false}, stream);
    run = {static_cast<const uint16_t*>(run.in) + left, static_cast<uint8_t*>(run.out) + left,
           run.count - left, run.bypass_cache};
    return encode_narrow<F, kThreshold, Encoder>(encoding, run, {stream.key, stream.index + left});
  }
  const WideEncoder<Float32, kThreshold> wide(encoding);
  const auto with = [&](const auto& body) {
    for_each_batch<uint16_t, uint8_t>(run, stream.index, body);
  };
  Encoder::has_plain_sign(encoding.format)
      ? with(NarrowBatches<F, kThreshold, Encoder, true>(encoding, wide, stream))
      : with(NarrowBatches<F, kThreshold, Encoder, false>(encoding, wide, stream));
}

template <class F, Threshold kThreshold>
void encode_from(const Encoding& encoding, Run run, Stream stream) {
  if constexpr (F::kWidth == 16 && kThreshold != Threshold::kSign) {
    constexpr bool kStochastic = kThreshold == Threshold::kRandom;
#ifdef LOWBIT_BYTE_LANES
    using Narrow = std::conditional_t<std::is_same_v<F, Bfloat16>, ByteEncoder<kStochastic>,
                                      NarrowEncoder<F, kStochastic>>;
#else
    using Narrow = NarrowEncoder<F, kStochastic>;
#endif
    if (Narrow::serves(encoding.format)) {
      return encode_narrow<F, kThreshold, Narrow>(encoding, run, stream);
    }
  }
  const Known known = known_of<Wide<F>>(encoding.format);
  if (encoding.format.bits <= 8) {
    if (known == Known::kNothing)
      return encode_wide<F, kThreshold, uint8_t, Known::kNothing>(encoding, run, stream);
    return encode_wide<F, kThreshold, uint8_t, Known::kPlain>(encoding, run, stream);
  }
  if constexpr (std::is_same_v<F, Float32>) {
    if (known == Known::kAligned)
      return encode_wide<F, kThreshold, uint16_t, Known::kAligned>(encoding, run, stream);
    if (known == Known::kPlain)
      return encode_wide<F, kThreshold, uint16_t, Known::kPlain>(encoding, run, stream);
  }
  encode_wide<F, kThreshold, uint16_t, Known::kNothing>(encoding, run, stream);
}

inline void encode(const Encoding& encoding, Dtype source, Run run, Stream stream) {
  with_layout(source, [&](auto layout) {
    using F = decltype(layout);
    if (encoding.rounding == Rounding::kStochastic) {
      // With narrow vectors the arithmetic takes longer than memory does, and hides plain stores.
      run.bypass_cache &= kVectorBytes >= 64;
      encode_from<F, Threshold::kRandom>(encoding, run, stream);
    } else if (encoding.rounding == Rounding::kNearest) {
      encode_from<F, Threshold::kParity>(encoding, run, Stream{});
    } else {
      encode_from<F, Threshold::kSign>(encoding, run, Stream{});
    }
  });
}

}  // namespace lowbit::LOWBIT_ISA
