#include "linear/linear.h"

#include "bindings/xla/parts.h"

namespace lowbit {
namespace {

// `layout` is whether the product is transposed, the tokens, and the dtypes of x and of the bias.
// An empty buffer stands for no bias.
ffi::Error handle_linear(ffi::ThreadPool pool, ffi::AnyBuffer x, ffi::AnyBuffer codes,
                         ffi::AnyBuffer scales, ffi::AnyBuffer global_scales, ffi::AnyBuffer bias,
                         ffi::Result<ffi::AnyBuffer> out, Spare, Words words, Sizes sizes,
                         Sizes layout) {
  return run_on(pool, [&](const ParallelFor& threads) {
    const Plan plan = Plan::from_words(words.begin(), words.size());
    const Grid grid = Grid::from_sizes({sizes.begin(), sizes.end()});
    if (layout.size() != 4) throw std::invalid_argument("lowbit's linear kernel got no layout");
    Product product{layout[0] != 0, layout[1], Dtype(layout[2]), Dtype(layout[3]), {}, {}, {}};
    const int64_t inputs = product.transposed ? grid.rows : grid.columns;
    const int64_t outputs = product.transposed ? grid.columns : grid.rows;
    product.x = data_of(x, product.tokens * inputs * size_of(product.dtype));
    product.out = data_of(*out, product.tokens * outputs * size_of(product.dtype));
    if (bias.size_bytes()) product.bias = data_of(bias, outputs * size_of(product.bias_dtype));
    linear(plan, grid, parts_of(plan, grid, codes, scales, global_scales), product, threads);
  });
}

XLA_FFI_DEFINE_HANDLER(kLinear, handle_linear,
                       ffi::Ffi::Bind()
                           .Ctx<ffi::ThreadPool>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Arg<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Ret<ffi::AnyBuffer>()
                           .Attr<Words>("plan")
                           .Attr<Sizes>("grid")
                           .Attr<Sizes>("layout"));

const XlaHandler kLinearHandler("lowbit_linear", kLinear);

}  // namespace
}  // namespace lowbit
