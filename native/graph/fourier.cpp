// The discrete Fourier transform, by Stockham's form of the fast one. It takes four signals at a time, one to a lane.
#include <cmath>
#include <utility>

#include "graph/operators.h"

namespace leanlstm {
namespace {

constexpr Index kAbreast = 4;
constexpr Index kMostPoints = 1 << 24, kLargestFactor = 1 << 12;  // the time goes with the length times its factors

using Lanes = float __attribute__((vector_size(4 * kAbreast), may_alias));

struct Complex {
  Lanes real, imaginary;

  Complex operator+(const Complex& other) const { return {real + other.real, imaginary + other.imaginary}; }
  Complex operator-(const Complex& other) const { return {real - other.real, imaginary - other.imaginary}; }
};

class Transform {
 public:
  explicit Transform(Index points) : points_(points), roots_(2 * points) {
    for (Index left = points, factor = 2; left > 1;) {
      if (factor > kLargestFactor) refuse("a length of ", points, " has a prime factor over 4096, which is the limit");
      const Index radix = left % 4 ? factor : 4;
      left % radix ? void(++factor) : (radices_.push_back(radix), void(left /= radix));
    }
    for (Index at = 0; at < points; ++at) {
      const double angle = -8 * std::atan(1.0) * at / points;
      roots_[2 * at] = std::cos(angle), roots_[2 * at + 1] = std::sin(angle);
    }
  }

  // Returns whichever of the two then has the result.
  Complex* operator()(Complex* x, Complex* y) const {
    Index stride = 1;
    for (const Index radix : radices_) {
      const Index apart = points_ / radix;
      for (Index first = 0; first < apart; first += stride) {
        for (Index at = 0; at < stride; ++at)
          butterfly(radix, x + first + at, apart, y + radix * first + at, stride, first);
      }
      std::swap(x, y), stride *= radix;
    }
    return x;
  }

 private:
  Complex turned(const Complex& x, Index by) const {
    const float cosine = roots_[2 * by], sine = roots_[2 * by + 1];
    return {x.real * cosine - x.imaginary * sine, x.real * sine + x.imaginary * cosine};
  }

  void butterfly(Index radix, const Complex* x, Index apart, Complex* y, Index stride, Index turn) const {
    if (radix == 4) {
      const Complex even = x[0] + x[2 * apart], odd = x[apart] + x[3 * apart];
      const Complex across = x[0] - x[2 * apart], other = x[apart] - x[3 * apart],
                    quarter{other.imaginary, -other.real};
      y[0] = even + odd;
      y[stride] = turned(across + quarter, turn);
      y[2 * stride] = turned(even - odd, 2 * turn);
      y[3 * stride] = turned(across - quarter, 3 * turn);
      return;
    }
    for (Index output = 0; output < radix; ++output) {
      Complex sum = x[0];
      for (Index input = 1, by = 0; input < radix; ++input) {
        if ((by += output * apart) >= points_) by -= points_;
        sum = sum + turned(x[input * apart], by);
      }
      y[output * stride] = turned(sum, output * turn);
    }
  }

  Index points_;
  std::vector<float> roots_;
  Shape radices_;
};

// Along the axis before the last. That has the real part, and may have the imaginary one.
Tensors fourier(Planner& p, const Tensors& in) {
  Shape shape = in[0].shape;
  if (shape.size() < 2 || shape.back() < 1 || shape.back() > 2 || shape.end()[-2] < 1 ||
      shape.end()[-2] > kMostPoints) {
    refuse("it takes from 1 to 2^24 points of one or two parts, not the shape ", shape);
  }
  const Index points = shape.end()[-2], parts = std::exchange(shape.back(), 2);
  const Tensor x = p.dense(in[0]), y = p.make(Type::real, shape), work = p.make(Type::real, {4, points, kAbreast});
  p.emit(y, [=, transform = Transform(points), rows = y.size() / points / 2, x = x.start, y = y.start,
             work = work.start](const Frame& frame) {
    Complex* own = frame.at<Complex>(work);
    for (Index first = 0; first < rows; first += kAbreast) {
      const Index lanes = std::min(kAbreast, rows - first);
      const float* from = frame.at<float>(x) + first * points * parts;
      float* to = frame.at<float>(y) + first * points * 2;
      std::fill_n(own, points, Complex{});
      for (Index lane = 0; lane < lanes; ++lane) {
        for (Index at = 0; at < points; ++at, from += parts) {
          own[at].real[lane] = from[0];
          if (parts == 2) own[at].imaginary[lane] = from[1];
        }
      }
      const Complex* result = transform(own, own + points);
      for (Index lane = 0; lane < lanes; ++lane) {
        for (Index at = 0; at < points; ++at) *to++ = result[at].real[lane], *to++ = result[at].imaginary[lane];
      }
    }
  });
  return {y};
}

}  // namespace

Operators fourier_operators() { return {{"fourier", "f", fourier}}; }

}  // namespace leanlstm
