// A whole model from its file, with no help from Python.
#pragma once

#include <deque>

#include "graph/model.h"
#include "loader/container.h"
#include "packer/parts.h"

namespace leanlstm {

// It keeps nothing of the file. Any number of threads may share one.
class SavedModel {
 public:
  // Throws std::invalid_argument with the reason.
  SavedModel(const Source& source, const Kernels& kernels, Index threads = 1);
  SavedModel(const SavedModel&) = delete;

  const Model& model() const { return *model_; }
  const Graph& graph() const { return *graph_; }
  const std::string& digest() const { return digest_; }
  // For each input, the output that feeds it in a stream, or kAbsent.
  const std::vector<Index>& state() const { return state_; }

 private:
  std::optional<Graph> graph_;
  std::deque<Packed<Network>> networks_;
  std::deque<Packed<Affine>> affines_;
  std::optional<Model> model_;
  std::vector<Index> state_;
  std::string digest_;
};

// The bytes must outlive it.
Source source_of(std::string_view bytes);

}  // namespace leanlstm
