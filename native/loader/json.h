// JSON from a file that cannot be trusted.
#pragma once

#include <nlohmann/json.hpp>
#include <string_view>

#include "loader/array.h"

namespace leanlstm {

using Json = nlohmann::json;

constexpr Index kMostDepth = 1000;  // about as deep as Python reads
constexpr Index kLongestShown = 200;

// A discarded value if the text is not JSON. One that is nested too deeply is refused.
Json parse_json(std::string_view text);

// For a message: short, and with no control characters.
std::string shown(const Json& value, std::size_t longest = kLongestShown);

// Whether it is a whole number within those limits.
bool is_between(const Json& value, Index least, Index most);

}  // namespace leanlstm
