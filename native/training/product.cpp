#include "training/product.h"

#include "executor/pool.h"

namespace leanlstm {

void train_product(const Kernels& kernels, Index threads, Side left, Side right, Index rows, Index terms, Index outputs,
                   Grid out) {
  Matrix matrix;
  matrix.shape(kernels, terms, outputs);
  if (right.transposed) matrix.set_transposed(0, terms, right.stored);
  for (Index term = 0; !right.transposed && term < terms; ++term) matrix.set_term(term, right.stored[term]);
  Team team(threads);
  team.run(team.size(), [&](Index member) {
    const KernelMode mode;
    const Index first = rows * member / team.size(), count = rows * (member + 1) / team.size() - first;
    left.transposed ? matrix.accumulate(left.stored.from(0, first), count, out.from(first))
                    : matrix.multiply(left.stored.from(first), count, {}, out.from(first));
  });
}

}  // namespace leanlstm
