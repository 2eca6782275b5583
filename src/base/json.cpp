#include "base/json.hpp"

#include <nlohmann/json.hpp>

namespace ingot {
namespace {

// A scan ahead of the parser, so that a hostile nest of brackets is refused before it costs memory.
bool too_deep(std::string_view text) {
  std::int64_t depth = 0;
  bool in_string = false;
  for (std::size_t i = 0; i < text.size() && depth <= kMaxJsonDepth; ++i) {
    const char c = text[i];
    if (c == '"') {
      in_string = !in_string;
    } else if (in_string) {
      i += c == '\\' ? 1 : 0;
    } else if (c == '[' || c == '{') {
      ++depth;
    } else if (c == ']' || c == '}') {
      --depth;
    }
  }
  return depth > kMaxJsonDepth;
}

// Searching on failure spares every value from carrying its path.
bool find_path(const nlohmann::json& from, const nlohmann::json* target, std::string& path) {
  if (&from == target) {
    return true;
  }
  if (!from.is_structured()) {
    return false;
  }
  std::size_t index = 0;
  for (auto child = from.begin(); child != from.end(); ++child, ++index) {
    if (find_path(*child, target, path)) {
      path.insert(0, from.is_object() ? "." + child.key() : concat('[', index, ']'));
      return true;
    }
  }
  return false;
}

std::string shortened(std::string text, std::size_t limit) {
  if (text.size() > limit) {
    text.resize(limit);
    text += "...";
  }
  return text;
}

} // namespace

JsonDocument::JsonDocument(std::string_view text, std::string name) : name_(std::move(name)) {
  if (too_deep(text)) {
    fail(Fault::package, name_, " is nested more than ", kMaxJsonDepth, " levels deep");
  }
  // The parser would take a zero byte for the end of the text.
  if (text.find('\0') != std::string_view::npos) {
    fail(Fault::package, name_, " is not valid JSON: it holds a zero byte");
  }
  try {
    root_ = std::make_unique<nlohmann::json>(nlohmann::json::parse(text));
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    fail(Fault::package, name_, " is not valid JSON: ", shortened(std::string(what.substr(what.find(' ') + 1)), 200));
  }
}

JsonDocument::~JsonDocument() = default;

std::string Json::place() const {
  std::string path;
  find_path(*document_->root_, value_, path);
  return document_->name_ + path;
}

void Json::expect(bool holds, std::string_view what) const {
  if (!holds) {
    reject("expected ", what, ", got ", shortened(value_->dump(-1, ' ', true), 60));
  }
}

bool Json::is_null() const { return value_->is_null(); }
bool Json::is_bool() const { return value_->is_boolean(); }
bool Json::is_integer() const { return value_->is_number_integer(); }
bool Json::is_number() const { return value_->is_number(); }
bool Json::is_string() const { return value_->is_string(); }
bool Json::is_array() const { return value_->is_array(); }

bool Json::boolean() const {
  expect(is_bool(), "true or false");
  return value_->get<bool>();
}

std::int64_t Json::integer(std::int64_t min, std::int64_t max) const {
  expect(is_integer(), "an integer");
  const auto value = value_->get<std::int64_t>();
  if (value < min || value > max || (value < 0 && value_->is_number_unsigned())) {
    expect(false, concat("an integer from ", min, " to ", max));
  }
  return value;
}

std::uint32_t Json::index() const { return static_cast<std::uint32_t>(integer(0, INT32_MAX)); }

double Json::real() const {
  if (is_number()) {
    return value_->get<double>();
  }
  expect(is_string() && (string() == "inf" || string() == "-inf" || string() == "nan"), "a number");
  if (string() == "nan") {
    return std::numeric_limits<double>::quiet_NaN();
  }
  return (string() == "inf" ? 1 : -1) * std::numeric_limits<double>::infinity();
}

const std::string& Json::string() const {
  expect(is_string(), "a string");
  return value_->get_ref<const std::string&>();
}

std::vector<Json> Json::items(std::size_t min, std::size_t max) const {
  expect(is_array(), "an array");
  const std::size_t size = value_->size();
  if (size < min || size > max) {
    const char* bound = size < min ? "at least " : "at most ";
    reject("expected ", min == max ? "" : bound, size < min ? min : max, " element(s), got ", size);
  }
  std::vector<Json> items;
  items.reserve(size);
  for (const nlohmann::json& item : *value_) {
    items.push_back(Json(document_, &item));
  }
  return items;
}

std::vector<std::pair<std::string_view, Json>> Json::members() const {
  expect(value_->is_object(), "an object");
  std::vector<std::pair<std::string_view, Json>> members;
  members.reserve(value_->size());
  for (const auto& [key, value] : value_->get_ref<const nlohmann::json::object_t&>()) {
    members.emplace_back(key, Json(document_, &value));
  }
  return members;
}

Json Json::at(std::string_view key) const {
  expect(value_->is_object(), "an object");
  const auto member = value_->find(key);
  if (member == value_->end()) {
    reject("the field '", key, "' is missing");
  }
  return {document_, &*member};
}

std::optional<Json> Json::find(std::string_view key) const {
  expect(value_->is_object(), "an object");
  const auto member = value_->find(key);
  if (member == value_->end() || member->is_null()) {
    return std::nullopt;
  }
  return Json(document_, &*member);
}

bool Json::has(std::string_view key) const {
  expect(value_->is_object(), "an object");
  return value_->contains(key);
}

bool Json::flag(std::string_view key) const {
  const auto member = find(key);
  return member && member->boolean();
}

std::string Json::text(std::string_view key) const {
  const auto member = find(key);
  return member ? member->string() : std::string();
}

std::string Json::dump() const { return value_->dump(); }

std::string json_quote(std::string_view text) {
  try {
    return nlohmann::json(text).dump();
  } catch (const nlohmann::json::exception&) {
    fail(Fault::argument, "the name '", text, "' is not UTF-8");
  }
}

} // namespace ingot
