#include "runtime/builder.hpp"

#include <unistd.h>

#include <algorithm>
#include <filesystem>

#include "base/error.hpp"
#include "package/write.hpp"
#include "runtime/kernels.hpp"

namespace ingot::test {

E::E(std::int64_t value) : op("int"), literal(concat(value)) {}
E::E(std::string op, std::vector<E> operands, std::string literal)
    : op(std::move(op)), operands(std::move(operands)), literal(std::move(literal)) {}
E operator+(const E& a, const E& b) { return {"add", {a, b}}; }
E operator*(const E& a, const E& b) { return {"mul", {a, b}}; }
E operator<(const E& a, const E& b) { return {"lt", {a, b}}; }

std::string join(const Texts& items) {
  std::string text;
  for (const std::string& item : items) {
    text += (text.empty() ? "" : ", ") + item;
  }
  return "[" + text + "]";
}

std::string temporary_path() {
  static struct Folder {
    std::filesystem::path path = std::filesystem::temp_directory_path() / concat("ingot-runtime-", getpid());
    int files = 0;
    ~Folder() { std::filesystem::remove_all(path); }
  } folder;
  std::filesystem::create_directories(folder.path);
  return folder.path / concat(folder.files++, ".ingot");
}

int VariantBuilder::id(const E& expression) {
  Texts parts{"'" + expression.op + "'"};
  for (const E& operand : expression.operands) {
    parts.push_back(concat(id(operand)));
  }
  if (!expression.literal.empty()) {
    parts.push_back(expression.literal);
  }
  const auto index = std::ranges::find(exprs_, join(parts)) - exprs_.begin();
  if (index == std::ssize(exprs_)) {
    exprs_.push_back(join(parts));
  }
  return static_cast<int>(index);
}

std::string VariantBuilder::ids(const std::vector<E>& expressions) {
  Texts items;
  for (const E& expression : expressions) {
    items.push_back(concat(id(expression)));
  }
  return join(items);
}

E VariantBuilder::symbol(const std::string& name, const std::string& source, const std::string& more) {
  symbols_.push_back(concat("{'name': '", name, "', 'source': {", source, "}, ", more, "}"));
  return {"symbol", {}, concat(symbols_.size() - 1)};
}

E VariantBuilder::size(const std::string& name, int input, int axis, const std::string& more) {
  return symbol(name, concat("'kind': 'size', 'input': ", input, ", 'axis': ", axis), more);
}

E VariantBuilder::read_symbol(const std::string& name, const std::string& more) {
  return symbol(name, "'kind': 'read'", more);
}

void VariantBuilder::guard(const E& condition, const std::string& text) {
  guards_.push_back(concat("{'condition': ", id(condition), ", 'text': '", text, "', 'source': 'model.py:7'}"));
}

Ref VariantBuilder::buffer(const std::string& json) {
  buffers_.push_back(json);
  return {static_cast<int>(buffers_.size()) - 1};
}

Ref VariantBuilder::input(const std::vector<E>& sizes, const std::string& more, std::vector<E> strides) {
  while (strides.size() < sizes.size()) {
    strides.insert(strides.begin(), strides.empty() ? E(1) : strides.front() * sizes[sizes.size() - strides.size()]);
  }
  inputs_.push_back(concat("{'kind': 'tensor', 'alignment': 16, 'sizes': ", ids(sizes), ", 'strides': ", ids(strides),
                           ", ", more, "}"));
  return buffer(concat("{'kind': 'input', 'index': ", inputs_.size() - 1, "}"));
}

Ref VariantBuilder::output(const std::vector<E>& sizes, const std::string& dtype) {
  outputs_.push_back(concat("{'kind': 'tensor', 'dtype': '", dtype, "', 'sizes': ", ids(sizes), "}"));
  return buffer(concat("{'kind': 'output', 'index': ", outputs_.size() - 1, "}"));
}

void VariantBuilder::scalar_output(const std::string& kind, const E& value) {
  outputs_.push_back(concat("{'kind': '", kind, "', 'value': ", id(value), "}"));
}

Ref VariantBuilder::temp(const E& elements) {
  return buffer(concat("{'kind': 'temp', 'bytes': ", id(elements * 4), "}"));
}

Ref VariantBuilder::weight(int index) { return buffer(concat("{'kind': 'weight', 'index': ", index, "}")); }

std::string VariantBuilder::operand(const Ref& ref, const std::string& access) {
  const std::string region = ref.sizes.empty() ? ""
                                               : concat(", 'region': {'item': 4, 'sizes': ", ids(ref.sizes),
                                                        ", 'strides': ", ids(ref.strides), "}");
  return concat("{'buffer': ", ref.buffer, ", 'offset': ", id(ref.offset), ", 'access': '", access, "'", region, "}");
}

std::string VariantBuilder::step(const std::string& op, const Texts& operands, const std::string& fields) {
  return concat("{'op': '", op, "', 'name': '", op, "_", step_count_++,
                "', 'source': 'model.py:12', 'operands': ", join(operands), ", ", fields, "}");
}

std::string VariantBuilder::combine_call(const E& columns, const E& rows, const E& scale, const E& pitch, int kernel,
                                         const E& when) {
  return concat("{'when': ", id(when), ", 'kernel': ", kernel, ", 'grid': ", ids({columns, rows, 1}),
                ", 'args': [{'operand': 0}, {'operand': 1}, {'operand': 2}, {'value': ", id(scale),
                "}, {'value': ", id(pitch), "}]}");
}

std::string VariantBuilder::launch(const Ref& out, const Ref& a, const Ref& b, const Texts& alternatives) {
  return step("launch", {operand(out, "w"), operand(a, "r"), operand(b, "r")}, "'alternatives': " + join(alternatives));
}

std::string VariantBuilder::combine(const Ref& out, const Ref& a, const Ref& b, const E& count, const E& scale,
                                    int kernel) {
  return launch(out, a, b, {combine_call(count, 1, scale, 0, kernel)});
}

std::string VariantBuilder::store(const Ref& out, const E& value, int kernel) {
  return step("launch", {operand(out, "w")},
              concat("'alternatives': [{'kernel': ", kernel, ", 'grid': ", ids({1, 1, 1}),
                     ", 'args': [{'operand': 0}, {'value': ", id(value), "}]}]"));
}

std::string VariantBuilder::fill(const Ref& out, const E& bytes, int value) {
  return step("fill", {operand(out, "w")}, concat("'bytes': ", id(bytes), ", 'value': ", value));
}

std::string VariantBuilder::copy(const Ref& out, const Ref& from, const E& bytes) {
  return step("copy", {operand(from, "r"), operand(out, "w")}, concat("'bytes': ", id(bytes)));
}

std::string VariantBuilder::refuse(const Ref& values, const E& count) {
  return step("launch", {operand(values, "r")},
              concat("'alternatives': [{'kernel': ", int{kRefuse}, ", 'grid': ", ids({1, 1, 1}),
                     ", 'args': [{'operand': 0}, {'value': ", id(count), "}, null]}]"));
}

std::string VariantBuilder::read(const Ref& from, const std::vector<E>& symbols, const std::string& dtype) {
  Texts indices;
  std::ranges::transform(symbols, std::back_inserter(indices), &E::literal);
  return step("read", {operand(from, "r")}, concat("'dtype': '", dtype, "', 'symbols': ", join(indices)));
}

std::string VariantBuilder::json() const {
  return concat("{'symbols': ", join(symbols_), ", 'exprs': ", join(exprs_), ", 'guards': ", join(guards_),
                ", 'inputs': ", join(inputs_), ", 'buffers': ", join(buffers_), ", 'steps': ", join(steps_),
                ", 'outputs': ", join(outputs_), ", 'lanes': ", lanes, ", 'result': 0}");
}

int PackageBuilder::weight(const std::string& name, const Sizes& sizes, const Ints& values, const std::string& more) {
  Texts numbers;
  for (const std::int64_t size : sizes) {
    numbers.push_back(concat(size));
  }
  weights_.push_back(
      concat("{'name': '", name, "', 'dtype': 'int32', 'sizes': ", join(numbers), more.empty() ? "" : ", ", more, "}"));
  if (!values.empty()) {
    stored_.push_back({name, DType::int32, sizes, std::as_bytes(std::span(values_.emplace_back(values)))});
  }
  return static_cast<int>(weights_.size()) - 1;
}

void PackageBuilder::entry(const std::string& name, const std::vector<VariantBuilder>& variants) {
  Texts inputs;
  Texts bodies;
  for (std::size_t i = 0; i < variants[0].input_count(); ++i) {
    inputs.push_back(concat("'", static_cast<char>('a' + i), "'"));
  }
  std::ranges::transform(variants, std::back_inserter(bodies), &VariantBuilder::json);
  entries_.push_back(concat("{", entry_fields, "'name': '", name, "', 'inputs': ", join(inputs),
                            ", 'signature': {'parameters': []}, 'variants': ", join(bodies), "}"));
}

std::string PackageBuilder::write(const Texts& targets) const {
  std::deque<std::string> blobs;
  std::vector<StoredTensor> tensors = stored_;
  const auto add = [&](const std::string& name, std::string bytes, bool json) {
    std::ranges::replace(bytes, '\'', json ? '"' : '\'');
    tensors.push_back(blob("__ingot__/" + name, blobs.emplace_back(std::move(bytes))));
  };
  Texts quoted;
  for (const std::string& target : targets) {
    const bool cpu = target == "cpu";
    const bool amd = target.starts_with("gfx");
    Texts kernels;
    const auto kernel = [&](const char* name, std::string code, const std::string& params, const std::string& more) {
      const std::string id = concat(target, "k", kernels.size());
      if (amd) {
        const int value = params.find("64") != std::string::npos ? 8 : params.find("32") != std::string::npos ? 4 : 2;
        code =
            code_object(name, name == std::string("store") ? std::vector{8, value} : std::vector{8, 8, 8, 4, 4}, code);
      }
      add("kernel/" + id, kernels.empty() && !combine_code.empty() ? combine_code : code, false);
      kernels.push_back(concat("{'name': '", name, "', 'binary': '", id, "', 'ptx': ",
                               cpu || amd ? "null" : "'" + id + "'", ", 'params': [", params, "], ", more, "}"));
    };
    const std::string params = "'ptr', 'ptr', 'ptr', 'i32', 'i32'";
    kernel("combine", cpu ? combine_tile() : combine_ptx(), params, combine_fields);
    for (const std::string type : {"u64", "f32", "f16", "bf16"}) {
      kernel("store", cpu ? store_tile(type) : store_ptx(type), "'ptr', '" + type + "'", "'threads': 1");
    }
    if (!cpu) {
      kernel("combine", combine_ptx(false, 60000), params, "'threads': 64, 'shared': 60000");
      kernel("combine", combine_ptx(), params, "'threads': 32, 'cooperative': true");
    }
    if (!cpu && !amd && std::stoi(target.substr(3)) >= 90) {
      kernel("combine", combine_ptx(true), params, "'threads': 32, 'shared': 32768, 'pdl': true, 'pdl_added': true");
      kernel("combine", combine_ptx(), params, "'threads': 32, 'cluster': 2");
      kernel("fetch", fetch_ptx(), "'tensormap', 'ptr'", "'threads': 32");
      kernel("combine", combine_ptx() + "\n// never waits\n", params,
             "'threads': 32, 'pdl': true, 'pdl_follows': true");
      kernel("combine", combine_ptx() + "\n// never waits\n", params, "'threads': 32, 'pdl': true");
      kernel("refuse", refuse_ptx(), "'ptr', 'i32', 'ptr'",
             "'threads': 1, 'checks': [{'code': 7, 'text': 'a value is negative', 'valued': true}]");
      kernel("geometry", geometry_ptx(), "'ptr'", "'threads': 32, 'shared': 32768, 'pdl': true, 'pdl_added': true");
    }
    add("plan/" + target,
        concat("{", plan_fields, "'target': '", target, "', 'kernels': ", join(kernels),
               ", 'entries': ", join(entries_), ", 'prepare': ", prepare, "}"),
        true);
    quoted.push_back("'" + target + "'");
  }
  if (!lm.empty()) {
    add("data/lm.json", lm, true);
  }
  add("manifest",
      concat("{", manifest_fields, "'producer': {}, 'targets': ", join(quoted), ", 'weights': ", join(weights_), "}"),
      true);
  const std::string path = temporary_path();
  write_package(path, std::move(tensors));
  return path;
}

} // namespace ingot::test
