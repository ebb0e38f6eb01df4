// The operators that work value by value.
#include <algorithm>
#include <cmath>
#include <tuple>

#include "graph/operators.h"

namespace leanlstm {
namespace {

// The inputs and a new result, broadcast to one shape. The result lies in memory as the latest full input does, and all
// have their axes in that order, so that a transposed tensor is walked as fast as a dense one.
struct Aligned {
  Tensors inputs;
  Tensor walked, result;

  Aligned(Planner& p, const Tensors& given, Type type) {
    Shape shape;
    for (const Tensor& each : given) shape = common_shape(shape, each.shape);
    Tensor leader{type, shape, dense_strides(shape), {}};
    for (const Tensor& each : given) {
      if (each.size() == leader.size() && is_older(leader, each)) leader = each.broadcast(shape);
    }
    const Shape order = leader.memory_order();
    for (const Tensor& each : given) {
      Tensor& input = inputs.emplace_back(each.broadcast(shape).permuted(order));
      const bool is_across = each.size() == leader.size() && std::abs(Runs<1>({&input}).steps[0]) > 1;
      if (is_across && type == Type::real) input = p.dense(input);  // a copy is faster than reading it lane by lane
    }
    walked = p.make(type, inputs[0].shape);
    result = walked.permuted(inverse_of(order));
  }
};

// For the operators that have no kernel. `function` takes a value of each input.
template <class Out, class... In, class Function, std::size_t... At>
Tensors one_by_one(Planner& p, const Tensors& in, Function function, std::index_sequence<At...>) {
  const Aligned all(p, in, std::is_same_v<Out, float> ? Type::real : Type::whole);
  const Runs<sizeof...(In) + 1> runs({&all.inputs[At]..., &all.walked});
  p.emit(all.walked, [=, from = std::array{all.inputs[At].start...}, to = all.walked.start](const Frame& frame) {
    const std::tuple inputs{frame.at<In>(from[At])...};
    Out* out = frame.at<Out>(to);
    runs.each_value([&](auto at) { out[at.back()] = function(std::get<At>(inputs)[at[At]]...); });
  });
  return {all.result};
}

template <class Out, class... In, class Function>
Tensors one_by_one(Planner& p, const Tensors& in, Function function) {
  return one_by_one<Out, In...>(p, in, function, std::index_sequence_for<In...>());
}

template <Elementwise op>
Tensors in_kernel(Planner& p, const Tensors& in) {
  const Aligned all(p, in, Type::real);
  p.emit_elementwise(op, all.inputs.front(), all.inputs.back(), all.walked);
  return {all.result};
}

// Whole numbers wrap around, and a quotient is rounded towards zero.
template <Elementwise op>
Whole of_whole(Whole a, Whole b) {
  const std::uint64_t first = a, second = b;
  if (op == Elementwise::divide && b == 0) refuse("it divides a whole number by zero");
  if (op == Elementwise::divide) return b == -1 ? Whole(-first) : a / b;
  if (op == Elementwise::maximum || op == Elementwise::minimum) return (a > b) == (op == Elementwise::maximum) ? a : b;
  return op == Elementwise::add ? first + second : op == Elementwise::subtract ? first - second : first * second;
}

template <Elementwise op>
Tensors binary(Planner& p, const Tensors& in) {
  require_same_type(in[0], in[1]);
  return in[0].type == Type::real ? in_kernel<op>(p, in) : one_by_one<Whole, Whole, Whole>(p, in, of_whole<op>);
}

template <class Compare>
Tensors compare(Planner& p, const Tensors& in) {
  require_same_type(in[0], in[1]);
  if (in[0].type == Type::real) return one_by_one<Whole, float, float>(p, in, Compare());
  return one_by_one<Whole, Whole, Whole>(p, in, Compare());
}

Tensors where(Planner& p, const Tensors& in) {
  require_same_type(in[1], in[2]);
  const auto choose = [](Whole flag, auto a, auto b) { return flag ? a : b; };
  if (in[1].type == Type::real) return one_by_one<float, Whole, float, float>(p, in, choose);
  return one_by_one<Whole, Whole, Whole, Whole>(p, in, choose);
}

Tensors power(Planner& p, const Tensors& in) {
  return one_by_one<float, float, float>(p, in, [](float x, float exponent) { return std::pow(x, exponent); });
}

Tensors atan2(Planner& p, const Tensors& in) {
  return one_by_one<float, float, float>(p, in, [](float y, float x) { return std::atan2(y, x); });
}

template <float (*function)(float)>
Tensors in_libm(Planner& p, const Tensors& in) {
  return one_by_one<float, float>(p, in, function);
}

Tensors to_float(Planner& p, const Tensors& in) {
  return one_by_one<float, Whole>(p, in, [](Whole x) { return float(x); });
}

Tensors to_int64(Planner& p, const Tensors& in) {
  return one_by_one<Whole, float>(p, in, [](float x) {
    if (!(std::abs(x) < 0x1p63f)) refuse("it casts NaN, infinity or too large a value to a whole number");
    return Whole(x);
  });
}

Tensors to_int32(Planner& p, const Tensors& in) {
  return one_by_one<Whole, Whole>(p, in, [](Whole x) { return std::int32_t(x); });
}

// Passes its first input on, unless one of the second is negative. The label then says why the call is refused, and is
// followed by the third input, or else by that negative number.
Tensors require(Planner& p, const Tensors& in) {
  const Tensor checked = p.dense(in[1]), shown = in[2].is_given() ? p.dense(in[2]) : Tensor{};
  const Step check = [&label = p.node().label, count = checked.size(), from = checked.start, shown = shown.start,
                      listed = std::min(shown.size(), kMostAxes)](const Frame& frame) {
    const Whole* least = std::min_element(frame.at<Whole>(from), frame.at<Whole>(from) + count);
    if (*least >= 0) return;
    const Whole* first = shown.buffer >= 0 ? frame.at<Whole>(shown) : least;
    const Shape numbers(first, first + listed);
    const std::string reason = label.substr(1, label.size() - 2);
    if (numbers.empty()) refuse(reason);
    refuse(reason, " ", listed == 1 ? text_of(numbers[0]) : text_of(numbers));
  };
  p.is_known(checked) && (!shown.is_given() || p.is_known(shown)) ? p.run_now(checked, check) : p.emit(checked, check);
  return {in[0]};
}

}  // namespace

Operators arithmetic_operators() {
  return {{"add", "aa", binary<Elementwise::add>},
          {"subtract", "aa", binary<Elementwise::subtract>},
          {"multiply", "aa", binary<Elementwise::multiply>},
          {"divide", "aa", binary<Elementwise::divide>},
          {"maximum", "aa", binary<Elementwise::maximum>},
          {"minimum", "aa", binary<Elementwise::minimum>},
          {"leaky_relu", "ff", in_kernel<Elementwise::leaky_relu>},
          {"sigmoid", "f", in_kernel<Elementwise::sigmoid>},
          {"tanh", "f", in_kernel<Elementwise::tanh>},
          {"exp", "f", in_kernel<Elementwise::exp>},
          {"sqrt", "f", in_kernel<Elementwise::sqrt>},
          {"log", "f", in_kernel<Elementwise::log>},
          {"erf", "f", in_kernel<Elementwise::erf>},
          {"elu", "f", in_kernel<Elementwise::elu>},
          {"sin", "f", in_libm<sinf>},
          {"cos", "f", in_libm<cosf>},
          {"floor", "f", in_libm<floorf>},
          {"power", "ff", power},
          {"atan2", "ff", atan2},
          {"equal", "aa", compare<std::equal_to<>>},
          {"less", "aa", compare<std::less<>>},
          {"where", "iaa", where},
          {"to_float", "i", to_float},
          {"to_int64", "f", to_int64},
          {"to_int32", "i", to_int32},
          {"require", "aiI", require}};
}

}  // namespace leanlstm
