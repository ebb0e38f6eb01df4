// The operators of a graph. graph/reference.py says what each computes.
#pragma once

#include "graph/planner.h"

namespace leanlstm {

// A letter of `signature` stands for each input:
//
//   a  any type    f  float32    i  whole numbers    k  whole numbers that a plan must know    s  only its shape is
//   read
//
// A capital may be absent, and a last * repeats the letter before it.
struct Operator {
  const char* name;
  std::string_view signature;
  Tensors (*plan)(Planner&, const Tensors& inputs);  // null for the one that branches
  Index outputs = 1;                                 // 0 for any number
  bool has_part = false;
  Index settings = 0;  // of a loop: how many of its inputs come before those that its body has arguments for

  bool loops() const { return settings; }
  bool branches() const { return !plan; }
  bool repeats() const { return signature.back() == '*'; }
  bool takes(Index inputs) const { return repeats() ? inputs >= letters() - loops() : inputs == letters(); }
  bool is_optional(Index input) const { return letter(input) < 'a'; }
  bool must_know(Index input) const { return role(input) == 'k'; }
  bool reads_values(Index input) const { return role(input) != 's'; }
  bool accepts(Index input, Type type) const {
    return role(input) == 'a' || role(input) == 's' || (role(input) == 'f') == (type == Type::real);
  }

 private:
  Index letters() const { return signature.size() - repeats(); }
  char letter(Index input) const { return signature[std::min(input, letters() - 1)]; }
  char role(Index input) const { return letter(input) | ('a' - 'A'); }
};

using Operators = std::vector<Operator>;

Operators arithmetic_operators();
Operators fourier_operators();
Operators indexing_operators();
Operators layer_operators();
Operators loop_operators();
Operators movement_operators();
Operators reduction_operators();
Operators window_operators();

Tensors linear(Planner& p, const Tensors& in);

// Null if there is none.
inline const Operator* operator_named(std::string_view name) {
  static const Operators groups[] = {arithmetic_operators(), fourier_operators(), indexing_operators(),
                                     layer_operators(),      loop_operators(),    movement_operators(),
                                     reduction_operators(),  window_operators(),  {{"if", "k", nullptr, 0}}};
  for (const Operators& group : groups) {
    for (const Operator& each : group) {
      if (name == each.name) return &each;
    }
  }
  return nullptr;
}

inline void require_same_type(const Tensor& first, const Tensor& second) {
  if (first.type != second.type) refuse("its inputs have different types");
}

// What was computed last has the layout that the layers want, where an input or a constant has its author's.
inline bool is_older(const Tensor& first, const Tensor& second) { return first.start.buffer < second.start.buffer; }

inline void require_shape(const Tensor& tensor, const char* what, const Shape& wanted) {
  if (tensor.shape != wanted) refuse(what, " must have shape ", wanted, ", not ", tensor.shape);
}

template <class Part>
const Part& part_as(const Planner& p) {
  if (!std::holds_alternative<const Part*>(p.part())) refuse("its part is of another kind");
  return *std::get<const Part*>(p.part());
}

inline Shape sizes_of(const Planner& p, const Tensor& known) {
  const auto values = p.values_of(known);
  for (const Whole size : values) {
    if (size < -kMostValues || size > kMostValues) refuse("a size of ", size, " is beyond the limit of 2^31");
  }
  return {values.begin(), values.end()};
}

// Which of `rank` axes are among those `listed`.
inline std::vector<bool> chosen_axes(const std::vector<Whole>& listed, Index rank) {
  std::vector<bool> chosen(rank);
  for (const Whole given : listed) {
    const Index axis = wrapped(given, rank, "axis");
    if (chosen[axis]) refuse("it names the axis ", axis, " twice");
    chosen[axis] = true;
  }
  return chosen;
}

}  // namespace leanlstm
