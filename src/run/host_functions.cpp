#include "run/host_functions.hpp"

#include <list>

#include "base/error.hpp"
#include "run/tensor.hpp"

namespace ingot::run {
namespace {

/// Turns a step's arguments into the C API's values, and owns what those point to.
class Arguments {
public:
  Arguments(const Step& step, Bindings& bindings, device::Id device)
      : step_(step), bindings_(bindings), device_(device) {}

  const ingot_value* convert(const std::vector<HostArg>& arguments) {
    std::vector<ingot_value>& list = lists_.emplace_back();
    for (const HostArg& argument : arguments) {
      list.push_back(convert(argument));
    }
    return list.data();
  }

private:
  ingot_value convert(const HostArg& argument) {
    const Values& values = bindings_.values();
    switch (argument.kind) {
    case HostArg::Kind::tensor:
      return {INGOT_TENSOR, {.tensor = tensor(argument)}};
    case HostArg::Kind::integer:
      return {INGOT_INT, {.integer = values.integer(argument.value)}};
    case HostArg::Kind::real:
      return {INGOT_FLOAT, {.real = values.real(argument.value)}};
    case HostArg::Kind::boolean:
      return {INGOT_BOOL, {.integer = values.holds(argument.value) ? 1 : 0}};
    case HostArg::Kind::string:
      return {INGOT_STRING, {.string = argument.text.c_str()}};
    case HostArg::Kind::list:
      return {INGOT_LIST, {.list = {convert(argument.items), argument.items.size()}}};
    default:
      return {};
    }
  }

  ingot_tensor tensor(const HostArg& argument) {
    device::View& view = views_.emplace_back();
    view.item = size_of(argument.dtype);
    for (std::size_t axis = 0; axis < argument.sizes.size(); ++axis) {
      view.sizes.push_back(bindings_.values().integer(argument.sizes[axis]));
      view.strides.push_back(bindings_.values().integer(argument.strides[axis]));
      if (view.sizes.back() < 0 || view.strides.back() < 0) {
        fail(Fault::package, describe(step_), ": an argument has a negative size or stride");
      }
    }
    return {bindings_.address(step_.operands[argument.operand], view.span().second),
            to_api(device_),
            static_cast<std::int32_t>(view.sizes.size()),
            to_api(argument.dtype),
            view.sizes.data(),
            view.strides.data(),
            0};
  }

  const Step& step_;
  Bindings& bindings_;
  device::Id device_;
  std::list<std::vector<ingot_value>> lists_;
  std::list<device::View> views_;
};

} // namespace

HostFunctions::HostFunctions(const Plan& plan) {
  std::map<std::string, const char*> schemas;
  for (const Entry& entry : plan.entries) {
    for (const Variant& variant : entry.variants) {
      for_each_step(variant.steps, [&](const Step& step) {
        if (const auto* host = std::get_if<HostStep>(&step.action)) {
          functions_.try_emplace(host->function);
          schemas.try_emplace(host->function, host->schema.c_str());
        }
      });
    }
  }
  for (const auto& [name, function] : functions_) {
    names_.push_back(name.c_str());
    schemas_.push_back(schemas.at(name));
  }
}

void HostFunctions::set(const std::string& name, ingot_host_function function, void* user) {
  const std::scoped_lock lock(mutex_);
  const auto found = functions_.find(name);
  if (found == functions_.end()) {
    fail(Fault::argument, "register: the model calls no host function named '", name, "'");
  }
  found->second = {function, user};
}

HostFunctions::Registered HostFunctions::find(const Step& step) const {
  const std::string& name = std::get<HostStep>(step.action).function;
  const std::scoped_lock lock(mutex_);
  const auto found = functions_.find(name);
  if (found == functions_.end() || found->second.function == nullptr) {
    fail(Fault::argument, describe(step), " calls the host function '", name, "', which is not registered");
  }
  return found->second;
}

void HostFunctions::call(const Step& step, Bindings& bindings, device::Id device, device::Stream stream) const {
  const auto& host = std::get<HostStep>(step.action);
  const Registered registered = find(step);
  Arguments arguments(step, bindings, device);
  const ingot_host_call call{sizeof(call),
                             host.function.c_str(),
                             arguments.convert(host.arguments),
                             host.arguments.size(),
                             host.results,
                             to_api(device),
                             stream};
  if (const char* message = registered.function(registered.user, &call)) {
    fail(Fault::device, describe(step), ": the host function '", host.function, "' failed: ", message);
  }
}

} // namespace ingot::run
