// Runs the core without Python, so that the tests can reach it under an emulator.
//
// With no argument it prints the instruction sets that the processor runs. Given one of them and
// the name of a service, it reads requests from its input until that ends, and answers each.
#include <cstdio>
#include <cstdlib>
#include <map>

#include "arrays.h"
#include "dispatch.h"
#include "linear/linear.h"
#include "optimizers/step.h"
#include "overflow/survey.h"
#include "stable/operations.h"
#include "training/rotate.h"

namespace {

using namespace lowbit;

const ParallelFor kThreads = on_new_threads(4);

// A request is some arrays, each after its length in bytes. An answer is too.
template <class T>
std::vector<T> read() {
  int64_t bytes;
  if (std::fread(&bytes, sizeof bytes, 1, stdin) != 1) std::exit(EXIT_SUCCESS);
  std::vector<T> items(bytes / sizeof(T));
  if (std::fread(items.data(), 1, bytes, stdin) != size_t(bytes)) std::exit(EXIT_FAILURE);
  return items;
}

template <class T>
void write(const std::vector<T>& items) {
  const int64_t bytes = items.size() * sizeof(T);
  std::fwrite(&bytes, sizeof bytes, 1, stdout);
  std::fwrite(items.data(), 1, bytes, stdout);
}

template <class Described>
Described read_fields() {
  const auto fields = read<int32_t>();
  return Described::from_words(fields.data(), fields.size());
}

void serve_rounding() {
  const auto conversion = read_fields<Conversion>();
  const auto stream = read<Stream>();
  const auto layout = read<int64_t>();  // Rows, columns, and whether the input is column-major.
  const auto in = read<char>();
  std::vector<char> out(layout[0] * layout[1] * size_of(conversion.result));
  auto axes = contiguous_axes(conversion, {layout[0], layout[1]}, {});
  if (layout[2]) {
    axes[0].in_stride = size_of(conversion.source);
    axes[1].in_stride = size_of(conversion.source) * layout[0];
  }
  convert(conversion, {in.data(), out.data(), stream.data(), axes, false}, kThreads);
  write(out);
}

// Answers with the parts, and the values that they give back.
void serve_quantization() {
  const auto plan = read_fields<Plan>();
  const Grid grid = Grid::from_sizes(read<int64_t>());
  const auto stream = read<Stream>();
  const bool transposed = read<int64_t>()[0];
  auto values = read<char>();
  std::vector<char> codes(grid.all_rows() * plan.code_bytes(grid.columns));
  std::vector<char> scales(grid.blocks() * plan.scale_bytes());
  std::vector<float> global_scale(plan.rule.has_global_scale);
  const Parts parts{codes.data(), scales.data(), global_scale.data()};
  quantize(plan, grid, values.data(), stream.data(), parts, kThreads, {}, transposed);
  dequantize(plan, grid, parts, values.data(), kThreads);
  write(codes), write(scales), write(global_scale), write(values);
}

void serve_linear() {
  const auto plan = read_fields<Plan>();
  const Grid grid = Grid::from_sizes(read<int64_t>());
  const auto layout = read<int64_t>();  // Whether it is transposed, the tokens and the dtype.
  auto codes = read<char>(), scales = read<char>(), global_scale = read<char>();
  const auto x = read<char>(), bias = read<char>();
  const Dtype dtype = Dtype(layout[2]);
  std::vector<char> out(layout[1] * bias.size());
  linear(plan, grid, {codes.data(), scales.data(), global_scale.data()},
         {layout[0] != 0, layout[1], dtype, dtype, x.data(), bias.data(), out.data()}, kThreads);
  write(out);
}

void serve_survey() {
  const Survey survey(read<uint64_t>());
  const auto in = read<char>();
  const int64_t size = survey.element_size();
  write(survey(in.data(), {{int64_t(in.size()) / size, size}}, kThreads));
}

// On float32 matrices, with exponents.
void serve_stensor() {
  const auto n = read<int64_t>();  // The operation, and the rows, depth and columns of a product.
  const auto a = read<float>(), b = read<float>();
  const auto of_a = read<int32_t>(), of_b = read<int32_t>();
  const int64_t count = n[0] == kMatmul ? n[1] * n[3] : int64_t(a.size());
  std::vector<float> out(count);
  std::vector<int32_t> of_out(count);
  const Numbers<float> left{a.data(), of_a.data()}, right{b.data(), of_b.data()};
  const Results<float> results{out.data(), of_out.data()};
  if (n[0] == kMatmul) {
    matmul<float>({1, n[1], n[2], n[3]}, {{left, n[2], 1}, 0}, {{right, n[3], 1}, 0}, results,
                  kThreads);
  } else {
    elementwise<float>(Elementwise(n[0]), {left, count}, {right, count}, results, count, kThreads);
  }
  write(out), write(of_out);
}

// Steps one row of weights in place. An array of the state that the rule lacks comes empty.
// For optax's rule the updates take the weights' place.
template <class Rule>
void serve_step() {
  const auto rule = read<Rule>();
  const auto to_float16 = read_fields<Conversion>();
  const auto stream = read<Stream>();
  const Dtype dtype = Dtype(read<int64_t>()[0]);
  auto weights = read<uint8_t>(), gradients = read<uint8_t>();
  std::vector<uint8_t> state[4];
  for (auto& each : state) each = read<uint8_t>();
  const auto at = [&](int i) { return state[i].empty() ? nullptr : state[i].data(); };
  const size_t count = weights.size() / size_of(dtype);
  const Parameter parameter{dtype,
                            dtype,
                            &to_float16.encoding,
                            weights.data(),
                            gradients.data(),
                            weights.data(),
                            {at(0), at(1)},
                            count,
                            stream[0],
                            {at(2), at(3)},
                            at(2) ? count : 0,
                            0};
  step(rule[0], {Shard{parameter, count, 0}}, kThreads);
  write(weights);
  for (const auto& each : state) write(each);
}

void serve_rotation() {
  const Rotation rotation = Rotation::from_words(read<int64_t>());
  const auto in = read<char>();
  const auto signs = read<float>();
  std::vector<float> out(rotation.matrices * rotation.groups() * rotation.size * rotation.columns);
  rotate(rotation, in.data(), signs.data(), out.data(), kThreads);
  write(out);
}

const std::map<std::string, void (*)()> kServices = {
    {"rounding", serve_rounding},
    {"quantization", serve_quantization},
    {"linear", serve_linear},
    {"survey", serve_survey},
    {"stensor", serve_stensor},
    {"Adam", serve_step<AdamRule>},
    {"Sgd", serve_step<SgdRule>},
    {"rotation", serve_rotation},
    {"OptaxAdam", serve_step<OptaxAdamRule>},
};

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    for (const InstructionSet set : supported_instruction_sets()) std::puts(name_of(set));
    return EXIT_SUCCESS;
  }
  use_instruction_set(arguments[1]);
  for (const auto serve = kServices.at(arguments[2]);;) serve();
}
