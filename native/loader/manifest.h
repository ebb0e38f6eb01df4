// From the JSON of a manifest to checked parts. What is not known is refused, since to ignore it would change results.
#pragma once

#include "graph/graph.h"
#include "loader/json.h"
#include "loader/parts.h"

namespace leanlstm {

using Names = std::initializer_list<const char*>;

void check_fields(const Json& entry, const char* what, Names required, Names optional = {});
const Array& array_of(const Json& name, const Arrays& arrays);
stored::Part part_of(const Json& entry, const Arrays& arrays);
Graph graph_of(const Json& entry, const Arrays& arrays);

}  // namespace leanlstm
