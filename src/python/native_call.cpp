// kernel[grid](...) inside a lowered module. Python binds each way of calling a kernel once. After that a call is
// recognised here, and goes to the kernel's op: through the dispatcher if anything could see that, and else directly,
// since the dispatcher's conversions take longer than the driver's launch.

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>
#include <deque>
#include <exception>

#include "base/error.hpp"
#include "python/bindings.hpp"
#include "python/native_op.hpp"

namespace nb = nanobind;

namespace ingot::python {
namespace {

// A constexpr that follows a size gives a pattern for each of its values.
constexpr std::size_t kMaxPatterns = 128;

/// The values that follow the grid, keywords' last.
using Values = std::span<PyObject* const>;

nb::object owned(PyObject* result) {
  if (result == nullptr) {
    throw nb::python_error();
  }
  return nb::steal(result);
}

bool equal(PyObject* a, PyObject* b) {
  const int result = a == b ? 1 : PyObject_RichCompareBool(a, b, Py_EQ);
  if (result < 0) {
    throw nb::python_error();
  }
  return result != 0;
}

/// One way of calling a kernel. Classes count because 1, 1.0 and True are equal, but give different kernels.
struct Pattern {
  std::vector<nb::str> keywords;
  /// For each value: its class, whether it is fixed, as a constexpr or an option is, and if so at what.
  std::vector<std::tuple<nb::object, bool, nb::object>> expected;
  /// For each parameter: "tensor", "int", "bool", "float", "none" or "" for a constexpr; its value's place, or else -1
  /// and its default.
  std::vector<std::tuple<std::string, std::int64_t, nb::object>> parameters;
  nb::object op;
  std::shared_ptr<NativeForm> form;

  [[nodiscard]] bool fits(Values values, PyObject* names) const {
    const Py_ssize_t count = names == nullptr ? 0 : PyTuple_GET_SIZE(names);
    bool same = values.size() == expected.size() && count == std::ssize(keywords);
    for (Py_ssize_t i = 0; same && i < count; ++i) {
      same = equal(PyTuple_GET_ITEM(names, i), keywords[i].ptr());
    }
    for (std::size_t i = 0; same && i < values.size(); ++i) {
      const auto& [type, fixed, value] = expected[i];
      same = nb::handle(values[i]).type().is(type) && (!fixed || equal(values[i], value.ptr()));
    }
    return same;
  }

  [[nodiscard]] PyObject* value(std::size_t parameter, Values values) const {
    const auto& [kind, place, fallback] = parameters[parameter];
    return place < 0 ? fallback.ptr() : values[place];
  }
  [[nodiscard]] const std::string& kind(std::size_t parameter) const { return std::get<0>(parameters[parameter]); }
};

/// Reads the op's arguments. False for an integer that is too large for them.
bool read_operands(const Pattern& pattern, Values values, std::vector<Operand>& operands, std::vector<void*>& tensors) {
  static PyObject* const kImplementation = PyUnicode_InternFromString("_cdata");
  for (std::size_t i = 0; i < pattern.parameters.size(); ++i) {
    PyObject* value = pattern.value(i, values);
    int overflow = 0;
    switch (pattern.kind(i)[0]) {
    case '\0':
      break;
    case 't':
      // A handle points to an at::Tensor, which is one pointer to its implementation.
      tensors[i] = PyLong_AsVoidPtr(owned(PyObject_GetAttr(value, kImplementation)).ptr());
      operands.push_back(tensor_operand(static_cast<void*>(&tensors[i])));
      break;
    case 'f':
      operands.push_back({std::bit_cast<Word>(nb::cast<double>(nb::handle(value)))});
      break;
    case 'n':
      operands.emplace_back();
      break;
    default:
      operands.push_back({static_cast<Word>(PyLong_AsLongLongAndOverflow(value, &overflow))});
    }
    if (PyErr_Occurred() != nullptr) {
      throw nb::python_error();
    }
    if (overflow != 0) {
      return false;
    }
  }
  return true;
}

/// The patterns of one kernel, the newest first. The GIL guards them.
class Calls {
public:
  /// `names` are those of the kernel's parameters. `watched` says whether anything could see an op being dispatched.
  Calls(std::vector<nb::str> names, nb::object watched) : names_(std::move(names)), watched_(std::move(watched)) {}

  void add(Pattern pattern) {
    patterns_.push_front(std::make_shared<const Pattern>(std::move(pattern)));
    patterns_.resize(std::min(patterns_.size(), kMaxPatterns));
  }

  /// False if it knows no kernel for the call.
  [[nodiscard]] bool launch(nb::handle grid, Values values, PyObject* keywords) const {
    // Comparing values may run Python, and so let another thread add a pattern: hence the index, and the copy.
    for (std::size_t i = 0; i < patterns_.size(); ++i) {
      const std::shared_ptr<const Pattern> pattern = patterns_[i];
      if (pattern->fits(values, keywords) && launch(*pattern, grid, values)) {
        return true;
      }
    }
    return false;
  }

private:
  [[nodiscard]] bool launch(const Pattern& pattern, nb::handle grid, Values values) const {
    std::vector<Operand> operands;
    std::vector<void*> tensors(names_.size());
    operands.reserve(names_.size());
    const bool readable = read_operands(pattern, values, operands, tensors);
    const NativeKernel* kernel = readable ? choose(pattern.form->kernels(), operands) : nullptr;
    if (kernel == nullptr) {
      return false;
    }
    const std::array<std::int64_t, 3> extents = read_grid(grid, pattern, values);
    if (nb::bool_(owned(PyObject_CallNoArgs(watched_.ptr())))) {
      dispatch(pattern, extents, values);
    } else {
      const nb::gil_scoped_release unlocked;
      kernel->launch(extents, operands);
    }
    return true;
  }

  [[nodiscard]] std::array<std::int64_t, 3> read_grid(nb::handle grid, const Pattern& pattern, Values values) const {
    nb::object given = nb::borrow(grid);
    if (PyCallable_Check(grid.ptr()) != 0) {
      const nb::dict named;
      for (std::size_t i = 0; i < names_.size(); ++i) {
        named[names_[i]] = nb::handle(pattern.value(i, values));
      }
      given = grid(named);
    }
    const nb::tuple axes = nb::borrow<nb::tuple>(owned(PySequence_Tuple(given.ptr())));
    check_axes(axes.size());
    std::array<std::int64_t, 3> extents{1, 1, 1};
    for (std::size_t axis = 0; axis < axes.size(); ++axis) {
      extents[axis] = PyNumber_AsSsize_t(PyTuple_GET_ITEM(axes.ptr(), axis), PyExc_OverflowError);
      if (extents[axis] == -1 && PyErr_Occurred() != nullptr) {
        throw nb::python_error();
      }
    }
    return extents;
  }

  static void dispatch(const Pattern& pattern, const std::array<std::int64_t, 3>& grid, Values values) {
    nb::list arguments;
    for (std::size_t i = 0; i < pattern.parameters.size(); ++i) {
      if (!pattern.kind(i).empty()) {
        arguments.append(nb::handle(pattern.value(i, values)));
      }
    }
    try {
      pattern.op(pattern.form->id(), nb::make_tuple(grid[0], grid[1], grid[2]), *arguments);
    } catch (const nb::python_error&) {
      rethrow_op_fault();
      throw;
    }
  }

  std::vector<nb::str> names_;
  nb::object watched_;
  std::deque<std::shared_ptr<const Pattern>> patterns_;
};

// Written against CPython because nanobind would pack the arguments into a tuple and a dict. `self` is a tuple of the
// Calls and the function for calls that it does not know, so that the garbage collector sees both.
PyObject* call(PyObject* self, PyObject* const* arguments, Py_ssize_t count, PyObject* keywords) noexcept {
  try {
    const auto all = static_cast<std::size_t>(count + (keywords == nullptr ? 0 : PyTuple_GET_SIZE(keywords)));
    const Calls& calls = *nb::inst_ptr<Calls>(PyTuple_GET_ITEM(self, 0));
    if (count > 0 && calls.launch(arguments[0], Values(arguments, all).subspan(1), keywords)) {
      Py_RETURN_NONE;
    }
    return PyObject_Vectorcall(PyTuple_GET_ITEM(self, 1), arguments, static_cast<std::size_t>(count), keywords);
  } catch (nb::python_error& error) {
    error.restore();
  } catch (...) {
    set_python_error(std::current_exception());
  }
  return nullptr;
}

nb::object native_call(nb::handle_t<Calls> calls, const nb::callable& otherwise) {
  // By way of a function with no parameters, which is how a compiler is told that the cast is meant.
  static PyMethodDef definition{"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(&call)),
                                METH_FASTCALL | METH_KEYWORDS, nullptr};
  return owned(PyCFunction_New(&definition, nb::make_tuple(calls, otherwise).ptr()));
}

} // namespace

void bind_native_call(nb::module_& module) {
  nb::class_<Calls>(module, "NativeCalls")
      .def(nb::init<std::vector<nb::str>, nb::object>(), nb::arg("names"), nb::arg("watched"))
      .def(
          "add",
          [](Calls& calls, decltype(Pattern::keywords) keywords, decltype(Pattern::expected) expected,
             decltype(Pattern::parameters) parameters, nb::object op, std::shared_ptr<NativeForm> form) {
            calls.add(
                {std::move(keywords), std::move(expected), std::move(parameters), std::move(op), std::move(form)});
          },
          nb::arg("keywords"), nb::arg("expected"), nb::arg("parameters"), nb::arg("op"), nb::arg("form"));
  module.def("native_call", &native_call, nb::arg("calls"), nb::arg("otherwise"));
}

} // namespace ingot::python
