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
  std::size_t copied = 0;
  bool in_string = false;
  Index depth = 0;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '"') {
      in_string = !in_string;
    } else if (!in_string) {
      depth += (letter == '[' || letter == '{') - (letter == ']' || letter == '}');
      if (depth > kMostDepth) refuse("its JSON is nested too deeply");
      if (letter == '\0') return Json::value_t::discarded;  // the parser would take it for the end
    } else if (letter == '\\' && at + 1 < text.size() && text[++at] == 'u') {
      const std::string_view escape = text.substr(at - 1);
      if (is_surrogate(escape, false) && is_surrogate(escape.substr(6), true)) {
        at += 6;
      } else if (is_surrogate(escape, false) || is_surrogate(escape, true)) {
        clean.append(text.substr(copied, at - copied)) += '\\';
        copied = at;
      }
    }
  }
  return Json::parse(clean.append(text.substr(copied)), nullptr, false);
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
