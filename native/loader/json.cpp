#include "loader/json.h"

namespace leanlstm {
namespace {

// Whether `text` begins with the escape of a first (\ud800 to \udbff) or of a second surrogate.
bool is_surrogate(std::string_view text, bool second) {
  const std::string_view digits = second ? "cdefCDEF" : "89abAB";
  return text.size() >= 6 && text.substr(0, 2) == "\\u" && (text[2] == 'd' || text[2] == 'D') &&
         digits.find(text[3]) != digits.npos;
}

}  // namespace

// Python writes a lone surrogate for an undecodable byte in a name or a note. The parser would refuse its escape, so
// that is kept as plain text.
Json parse_json(std::string_view text) {
  std::string clean;
  clean.reserve(text.size());
  bool in_string = false;
  for (Index depth = 0, taken; !text.empty(); clean += text.substr(0, taken), text.remove_prefix(taken)) {
    taken = 1;
    if (text[0] == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += (text[0] == '[' || text[0] == '{') - (text[0] == ']' || text[0] == '}');
      if (depth > kMostDepth) refuse("its JSON is nested too deeply");
      if (text[0] == '\0') return Json::value_t::discarded;  // the parser would take it for the end
    } else if (is_surrogate(text, false) && is_surrogate(text.substr(6), true)) {
      taken = 8;
    } else if (text[0] == '\\' && text.size() > 1) {
      taken = 2;
      if (is_surrogate(text, false) || is_surrogate(text, true)) clean += '\\';
    }
  }
  return Json::parse(clean, nullptr, false);
}

std::string shown(const Json& value, std::size_t longest) {
  std::string text = value.dump(-1, ' ', true, Json::error_handler_t::replace);
  if (value.is_string()) text.front() = text.back() = '\'';
  return text.size() <= longest ? text : text.substr(0, longest) + "...";
}

bool is_between(const Json& value, Index least, Index most) {
  if (value.is_number_unsigned() && value.get<std::uint64_t>() > std::uint64_t(most)) return false;
  return value.is_number_integer() && least <= value.get<Index>() && value.get<Index>() <= most;
}

}  // namespace leanlstm
