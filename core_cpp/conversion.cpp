#include "conversion.h"

#include <algorithm>
#include <cstring>
#include <stdexcept>

#include "dispatch.h"

namespace lowbit {
namespace {

// Two-step conversions pass this many elements at a time through a buffer that stays in L1.
constexpr size_t kPiece = 4096;

bool is_float(Dtype dtype) { return dtype >= Dtype::kBfloat16 && dtype <= Dtype::kFloat64; }

Dtype code_type(const Format& format) { return format.bits <= 8 ? Dtype::kUint8 : Dtype::kUint16; }

bool is_valid(const Encoding& encoding) {
  const Format& format = encoding.format;
  return format.bits >= 2 && format.bits <= 16 && format.mantissa_bits >= 0 &&
         format.mantissa_bits < format.bits && encoding.rounding >= Rounding::kNearest &&
         encoding.rounding <= Rounding::kStochastic;
}

bool is_valid(const Conversion& c) {
  if (c.operation == Operation::kRandomBits) return c.result == Dtype::kInt32;
  if (!is_valid(c.encoding) || !is_valid(c.into_result)) return false;
  const Dtype codes = code_type(c.encoding.format);
  if (c.operation == Operation::kEncode) return is_float(c.source) && c.result == codes;
  if (!is_float(c.result) || code_type(c.into_result.format) != Dtype::kUint16) return false;
  if (c.operation == Operation::kDecode) return c.source == codes;
  return c.operation == Operation::kRoundTo && c.source == c.result;
}

// Calls body(piece, index of its first element in the run).
template <class Body>
void for_each_piece(Run run, Dtype source, Dtype result, Body body) {
  for (size_t at = 0; at < run.count; at += kPiece) {
    body(Run{static_cast<const char*>(run.in) + at * size_of(source),
             static_cast<char*>(run.out) + at * size_of(result), std::min(kPiece, run.count - at),
             false},
         at);
  }
}

void decode(const Conversion& c, const RoundingKernels& k, Run run) {
  const Format& format = c.encoding.format;
  if (size_of(c.result) > 2) return k.decode(format, c.result, run);
  if (k.decode_narrow(format, c.result, run)) return;
  for_each_piece(run, code_type(format), c.result, [&](Run piece, size_t) {
    alignas(64) uint32_t exact[kPiece];
    k.decode(format, Dtype::kFloat32, {piece.in, exact, piece.count, false});
    k.encode(c.into_result, Dtype::kFloat32, {exact, piece.out, piece.count, false}, {});
  });
}

void round_to(const Conversion& c, const RoundingKernels& k, Run run, Stream stream) {
  for_each_piece(run, c.source, c.result, [&](Run piece, size_t at) {
    alignas(64) uint16_t codes[kPiece];
    k.encode(c.encoding, c.source, {piece.in, codes, piece.count, false},
             {stream.key, stream.index + at});
    decode(c, k, {codes, piece.out, piece.count, false});
    if (!c.encoding.format.has_nan) k.copy_nans(c.source, piece);
  });
}

}  // namespace

size_t size_of(Dtype dtype) {
  if (dtype == Dtype::kUint8) return 1;
  if (dtype == Dtype::kFloat32 || dtype == Dtype::kInt32) return 4;
  return dtype == Dtype::kFloat64 ? 8 : 2;
}

Conversion Conversion::from_words(const int32_t* words, size_t count) {
  Conversion conversion{};
  const bool whole = count * sizeof(int32_t) == sizeof conversion;
  if (whole) std::memcpy(&conversion, words, sizeof conversion);
  if (!whole || !is_valid(conversion)) {
    throw std::invalid_argument("lowbit's core and its Python package disagree: reinstall lowbit");
  }
  return conversion;
}

void Conversion::operator()(Run run, Stream stream) const {
  const RoundingKernels& k = kernels<RoundingKernels>();
  switch (operation) {
    case Operation::kEncode:
      return k.encode(encoding, source, run, stream);
    case Operation::kDecode:
      return decode(*this, k, run);
    case Operation::kRoundTo:
      return round_to(*this, k, run, stream);
    case Operation::kRandomBits:
      return k.random_bits(run, stream);
  }
}

}  // namespace lowbit
