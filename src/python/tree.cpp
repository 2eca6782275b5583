#include "python/tree.hpp"

#include <algorithm>

#include "python/arrays.hpp"

namespace ingot::python {
namespace {

nb::object results_module() { return nb::module_::import_("ingot._runtime.results"); }

constexpr std::int64_t kMaxObjects = 1 << 16;

nb::object to_python(const Json& json) { return nb::module_::import_("json").attr("loads")(json.dump().c_str()); }

nb::object to_key(const Json& json) {
  PyObject* key = (json.is_string() ? to_python(json) : nb::int_(json.integer())).release().ptr();
  if (json.is_string()) {
    PyUnicode_InternInPlace(&key);
  }
  return nb::steal(key);
}

std::string text_of(nb::handle value) { return nb::str(value).c_str(); }

bool is_plain(nb::handle value) {
  PyObject* object = value.ptr();
  return value.is_none() || PyUnicode_Check(object) || PyLong_Check(object) || PyFloat_Check(object);
}

std::string show(nb::handle value) { return is_plain(value) ? nb::repr(value).c_str() : name_of_type(value); }

bool is_mapping(nb::handle value) {
  return PyDict_Check(value.ptr()) || nb::isinstance(value, nb::module_::import_("collections.abc").attr("Mapping"));
}

} // namespace

Tree::Tree(const Json& json, std::size_t leaf_count, std::string path) : path_(std::move(path)) {
  if (json.is_integer()) {
    leaf_ = static_cast<std::size_t>(json.integer(0, static_cast<std::int64_t>(leaf_count) - 1));
  } else if (json.has("const")) {
    kind_ = Kind::constant;
    value_ = to_python(json.at("const"));
  } else if (json.has("argument")) {
    kind_ = Kind::argument;
    leaf_ = static_cast<std::size_t>(json.at("argument").integer(0, kMaxObjects));
  } else if (json.has("tuple") || json.has("list")) {
    kind_ = json.has("tuple") ? Kind::tuple : Kind::list;
    for (const Json& item : json.at(kind_ == Kind::tuple ? "tuple" : "list").items()) {
      children_.emplace_back(item, leaf_count, concat(path_, '.', children_.size()));
    }
  } else {
    kind_ = json.has("object") ? Kind::object : Kind::dict;
    ordered_ = json.flag("ordered");
    nb::list fields;
    for (const Json& item : json.at(kind_ == Kind::object ? "object" : "dict").items()) {
      const std::vector<Json> pair = item.items(2, 2);
      if (kind_ == Kind::object && !pair[0].is_string()) {
        item.reject("a field's name must be a string");
      }
      fields.append(keys_.emplace_back(to_key(pair[0])));
      children_.emplace_back(pair[1], leaf_count, concat(path_, '.', text_of(keys_.back())));
    }
    if (kind_ == Kind::object && json.text("form") == "instance") {
      kind_ = Kind::instance;
      leaf_ = leaf_count + static_cast<std::size_t>(json.at("number").integer(0, kMaxObjects));
      value_ = nb::module_::import_("ingot._runtime.objects")
                   .attr("Expected")(path_.c_str(), json.text("class").c_str(), fields, to_python(json.at("fixed")));
    } else if (kind_ == Kind::object) {
      value_ = results_module().attr("Maker")(json.text("class").c_str(), json.text("form").c_str(), fields);
    }
  }
}

void Tree::list_leaves(std::vector<std::size_t>& indices) const {
  if (kind_ == Kind::leaf) {
    indices.push_back(leaf_);
  }
  for (const Tree& child : children_) {
    child.list_leaves(indices);
  }
}

void Tree::flatten_node(nb::handle value, std::span<nb::object> leaves) const {
  if (kind_ == Kind::constant) {
    const bool same_text = PyUnicode_CheckExact(value.ptr()) && value.equal(value_);
    if (!value.is(value_) && !same_text && !results_module().attr("same_constant")(value_, value).is(Py_True)) {
      fail(Fault::input, "'", path_, "' was fixed at export: expected ", nb::repr(value_).c_str(), ", got ",
           show(value));
    }
  } else if (value.is_none()) {
    return;
  } else if (kind_ == Kind::instance) {
    flatten_instance(value, leaves);
  } else if (kind_ == Kind::tuple || kind_ == Kind::list) {
    flatten_sequence(value, leaves);
  } else if (kind_ == Kind::dict || (!PyTuple_Check(value.ptr()) && is_mapping(value))) {
    flatten_mapping(value, leaves);
  } else {
    flatten_fields(value, leaves);
  }
}

void Tree::flatten_sequence(nb::handle value, std::span<nb::object> leaves) const {
  const bool sequence = PyTuple_Check(value.ptr()) || PyList_Check(value.ptr());
  for (std::size_t i = 0;; ++i) {
    // Checked at each element, since flattening one may run Python code that changes a list.
    if (!sequence || PySequence_Fast_GET_SIZE(value.ptr()) != std::ssize(children_)) {
      fail(Fault::input, "'", path_, "': expected a ", kind_ == Kind::tuple ? "tuple" : "list", " of ",
           children_.size(), ", got ",
           sequence ? concat("a ", name_of_type(value), " of ", nb::len(value)) : show(value));
    }
    if (i == children_.size()) {
      return;
    }
    children_[i].flatten(nb::borrow(PySequence_Fast_GET_ITEM(value.ptr(), static_cast<Py_ssize_t>(i))), leaves);
  }
}

void Tree::flatten_mapping(nb::handle value, std::span<nb::object> leaves) const {
  // Asking before indexing keeps a defaultdict from inventing an element.
  const auto present = [&](const nb::object& key) {
    const int found = PySequence_Contains(value.ptr(), key.ptr());
    if (found < 0) {
      nb::raise_python_error();
    }
    return found == 1;
  };
  const auto expected = [&] {
    nb::list keys;
    for (const nb::object& key : keys_) {
      keys.append(key);
    }
    return keys;
  };
  const bool mapping = is_mapping(value);
  if (!mapping || nb::len(value) != keys_.size() || !std::ranges::all_of(keys_, present)) {
    fail(Fault::input, "'", path_, "': expected a dict with the keys ", text_of(expected()), ", got ",
         mapping ? "the keys " + text_of(nb::list(value)) : show(value));
  }
  if (ordered_ && !nb::list(value).equal(expected())) {
    fail(Fault::input, "'", path_, "': the model iterates over this dict, so expected its keys in the order ",
         text_of(expected()), ", got ", text_of(nb::list(value)));
  }
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    children_[i].flatten(nb::object(value[keys_[i]]), leaves);
  }
}

void Tree::flatten_fields(nb::handle value, std::span<nb::object> leaves) const {
  for (std::size_t i = 0; i < keys_.size(); ++i) {
    const nb::object field = nb::getattr(value, keys_[i], nb::handle());
    if (!field.is_valid()) {
      fail(Fault::input, "'", path_, "': expected an object with the field '", text_of(keys_[i]), "', got ",
           show(value));
    }
    children_[i].flatten(field, leaves);
  }
}

void Tree::flatten_instance(nb::handle value, std::span<nb::object> leaves) const {
  if (leaf_ >= leaves.size()) {
    fail(Fault::package, "'", path_, "': the signature counts fewer objects than it has");
  }
  if (std::ranges::any_of(leaves, [&](const nb::object& other) { return other.is(value); })) {
    fail(Fault::input, "'", path_, "': expected an object of its own, got one that is also another argument");
  }
  value_.attr("check")(value);
  leaves[leaf_] = nb::borrow(value);
  flatten_fields(value, leaves);
}

nb::object Tree::build(std::span<const nb::object> leaves, std::span<const nb::object> bound) const {
  if (kind_ == Kind::argument || kind_ == Kind::instance) {
    if (kind_ == Kind::instance || leaf_ >= bound.size() || !bound[leaf_].is_valid()) {
      fail(Fault::package, "'", path_, "' is an object that the call was not given");
    }
    return bound[leaf_];
  }
  if (kind_ == Kind::leaf) {
    return leaves[leaf_];
  }
  if (kind_ == Kind::constant) {
    return is_plain(value_) ? value_ : nb::module_::import_("copy").attr("deepcopy")(value_);
  }
  if (kind_ == Kind::dict) {
    nb::dict dict;
    for (std::size_t i = 0; i < keys_.size(); ++i) {
      dict[keys_[i]] = children_[i].build(leaves, bound);
    }
    return dict;
  }
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(children_)));
  if (!tuple.is_valid()) {
    nb::raise_python_error();
  }
  for (std::size_t i = 0; i < children_.size(); ++i) {
    PyTuple_SET_ITEM(tuple.ptr(), static_cast<Py_ssize_t>(i), children_[i].build(leaves, bound).release().ptr());
  }
  return kind_ == Kind::tuple ? tuple : kind_ == Kind::list ? nb::list(tuple) : value_(tuple);
}

Signature::Signature(std::string entry, std::string_view json, std::span<const char* const> inputs)
    : entry_(std::move(entry)), input_count_(inputs.size()) {
  std::string flat;
  if (json == "null") {
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      flat += concat(i == 0 ? "" : ",", R"({"kind":"either","required":true,"name":)", json_quote(inputs[i]),
                     R"(,"tree":)", i, "}");
    }
    flat = R"({"parameters":[)" + flat + "]}";
  }
  const JsonDocument document(flat.empty() ? json : flat, "the signature of " + entry_);
  if (const auto objects = document.root().find("objects")) {
    object_count_ = static_cast<std::size_t>(objects->integer(0, kMaxObjects));
  }
  for (const Json& item : document.root().at("parameters").items()) {
    const std::string& kind = item.at("kind").string();
    Parameter parameter{.name = to_key(item.at("name")),
                        .positional = kind != "keyword",
                        .keyword = kind != "positional",
                        .required = item.flag("required"),
                        .tree = Tree(item.at("tree"), inputs.size(), item.at("name").string())};
    if (const auto defaults = item.find("default"); defaults && !parameter.required) {
      std::vector<std::size_t> leaves;
      parameter.tree.list_leaves(leaves);
      const std::vector<Json> values = defaults->items(leaves.size(), leaves.size());
      for (std::size_t i = 0; i < leaves.size(); ++i) {
        parameter.defaults.emplace_back(leaves[i], to_python(values[i]));
      }
    }
    positional_count_ += parameter.positional ? 1 : 0;
    parameters_.push_back(std::move(parameter));
  }
}

void Signature::bind(const nb::args& args, const nb::kwargs& kwargs, std::span<nb::object> leaves) const {
  const std::size_t given = args.size();
  const std::size_t keywords = kwargs.size();
  if (given > positional_count_) {
    fail(Fault::input, describe(), " takes ", positional_count_, " positional argument(s), got ", given);
  }
  std::size_t position = 0;
  std::size_t matched = 0;
  const Parameter* missing = nullptr;
  for (const Parameter& parameter : parameters_) {
    PyObject* value = keywords != 0 && parameter.keyword ? PyDict_GetItem(kwargs.ptr(), parameter.name.ptr()) : nullptr;
    matched += value != nullptr ? 1 : 0;
    if (parameter.positional && position < given) {
      if (value != nullptr) {
        fail(Fault::input, describe(), " got two values for '", text_of(parameter.name), "'");
      }
      value = PyTuple_GET_ITEM(args.ptr(), static_cast<Py_ssize_t>(position++));
    }
    if (value != nullptr) {
      parameter.tree.flatten(value, leaves);
    } else if (parameter.required) {
      missing = missing == nullptr ? &parameter : missing;
    } else {
      for (const auto& [leaf, fallback] : parameter.defaults) {
        leaves[leaf] = fallback;
      }
    }
  }
  if (matched != keywords) {
    reject_keywords(kwargs);
  }
  if (missing != nullptr) {
    fail(Fault::input, describe(), " is missing the argument '", text_of(missing->name), "'");
  }
}

void Signature::reject_keywords(const nb::kwargs& kwargs) const {
  for (const auto& item : kwargs) {
    const auto takes = [&](const Parameter& parameter) {
      return parameter.keyword && parameter.name.equal(item.first);
    };
    if (std::ranges::none_of(parameters_, takes)) {
      fail(Fault::input, describe(), " has no keyword argument '", text_of(item.first), "'");
    }
  }
  fail(Fault::package, describe(), " has two parameters of one name");
}

std::string Signature::describe() const {
  std::string list;
  for (const Parameter& parameter : parameters_) {
    list += concat(list.empty() ? "" : ", ", text_of(parameter.name), parameter.required ? "" : "=...");
  }
  return concat(entry_, '(', list, ')');
}

} // namespace ingot::python
