// The few entries of ONNX Runtime's C interface that a custom operator needs. No package ships its headers, and the
// interface only ever grows at its end, so the positions that API version 16 has are enough.
#pragma once

#include <cstddef>
#include <cstdint>

namespace leanlstm::ort {

constexpr std::uint32_t kVersion = 16;
constexpr int kAnyType = 0, kFloat = 1, kInt32 = 6, kInt64 = 7, kBool = 9;
constexpr int kInvalidArgument = 2, kRequired = 0, kOptional = 1, kVariadic = 2, kDefaultMemory = 0;

struct Status {};  // opaque, and null for success
struct Value;
struct Shape;
struct Context;
struct KernelInfo;
struct Domain;
struct SessionOptions;
struct Api;

struct ApiBase {
  const Api* (*get_api)(std::uint32_t version);
};

struct Operator {
  std::uint32_t version;
  void* create_without_status;
  const char* (*name)(const Operator*);
  const char* (*provider)(const Operator*);
  int (*input_type)(const Operator*, std::size_t);
  std::size_t (*inputs)(const Operator*);
  int (*output_type)(const Operator*, std::size_t);
  std::size_t (*outputs)(const Operator*);
  void* compute_without_status;
  void (*destroy)(void* kernel);
  int (*input_need)(const Operator*, std::size_t);
  int (*output_need)(const Operator*, std::size_t);
  int (*input_memory)(const Operator*, std::size_t);
  int (*fewest_inputs)(const Operator*);
  int (*inputs_are_alike)(const Operator*);
  int (*fewest_outputs)(const Operator*);
  int (*outputs_are_alike)(const Operator*);
  Status* (*create)(const Operator*, const Api*, const KernelInfo*, void** kernel);
  Status* (*compute)(void* kernel, Context*);
};

struct Api {
  void* entries[100];

  Status* failure(const char* message) const { return call(0, kInvalidArgument, message); }
  Status* create_domain(const char* name, Domain** domain) const { return call(26, name, domain); }
  Status* add_operator(Domain* domain, const Operator* added) const { return call(27, domain, added); }
  Status* add_domain(SessionOptions* options, Domain* domain) const { return call(28, options, domain); }
  Status* data(const Value* value, void** data) const { return call(51, value, data); }
  Status* type(const Shape* shape, int* type) const { return call(60, shape, type); }
  Status* rank(const Shape* shape, std::size_t* rank) const { return call(61, shape, rank); }
  Status* sizes(const Shape* shape, std::int64_t* sizes, std::size_t rank) const {
    return call(62, shape, sizes, rank);
  }
  Status* shape(const Value* value, Shape** shape) const { return call(65, value, shape); }
  Status* attribute(const KernelInfo* info, const char* name, std::int64_t* value) const {
    return call(86, info, name, value);
  }
  Status* attribute(const KernelInfo* info, const char* name, char* text, std::size_t* size) const {
    return call(87, info, name, text, size);
  }
  Status* output_count(const Context* context, std::size_t* count) const { return call(89, context, count); }
  Status* input_count(const Context* context, std::size_t* count) const { return call(88, context, count); }
  Status* input(const Context* context, std::size_t index, const Value** value) const {
    return call(90, context, index, value);
  }
  Status* output(Context* context, std::size_t index, const std::int64_t* sizes, std::size_t rank,
                 Value** value) const {
    return call(91, context, index, sizes, rank, value);
  }
  void release(Status* status) const { reinterpret_cast<void (*)(Status*)>(entries[93])(status); }
  void release(Shape* shape) const { reinterpret_cast<void (*)(Shape*)>(entries[99])(shape); }

 private:
  template <class... Arguments>
  Status* call(int position, Arguments... arguments) const {
    return reinterpret_cast<Status* (*)(Arguments...)>(entries[position])(arguments...);
  }
};

}  // namespace leanlstm::ort
