// The operators of a graph. core/graph/reference.py says what each computes.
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

  bool branches() const { return !plan; }
  bool repeats() const { return signature.back() == '*'; }
  bool takes(Index inputs) const { return repeats() ? inputs >= letters() : inputs == letters(); }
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
Operators layer_operators();
Operators movement_operators();
Operators reduction_operators();

// Null if there is none.
inline const Operator* operator_named(std::string_view name) {
  static const Operators groups[] = {arithmetic_operators(),
                                     layer_operators(),
                                     movement_operators(),
                                     reduction_operators(),
                                     {{"if", "k", nullptr, 0}}};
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
