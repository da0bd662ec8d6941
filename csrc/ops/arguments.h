// What Python gives an op when it is recorded, and the registry that finds the op by name.
#pragma once

#include <map>
#include <optional>
#include <span>
#include <string>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "matrix.h"
#include "recording.h"

namespace playhead {

// A module of the checkpoint, under the name that adapters know it by.
struct Module {
  std::string name;
  const Matrix& weight;  // Read at each replay, since an update of the weights swaps it.
  Floats bias;           // Empty for none.
};

// A contiguous array that the recording keeps alive.
struct Array {
  enum class Kind { floating, signed_integer, unsigned_integer, other };

  void* data;
  Kind kind;
  size_t item_bytes, size;
  std::vector<int> shape;

  template <class T>
  T* as() const {
    const Kind wanted = std::is_floating_point_v<T> ? Kind::floating
                        : std::is_signed_v<T>       ? Kind::signed_integer
                                                    : Kind::unsigned_integer;
    require(kind == wanted && item_bytes == sizeof(T), "an array has the wrong type");
    return static_cast<T*>(data);
  }
};

// One Python value. The monostate is None.
struct Argument {
  using List = std::vector<Argument>;

  std::variant<std::monostate, bool, int64_t, double, std::string, Dtype, Array, const Matrix*,
               List>
      value;

  bool is_none() const { return std::holds_alternative<std::monostate>(value); }

  // T is a number, bool, string, Dtype or Module, a span or Grid, or an optional or vector of any.
  template <class T>
  T as() const {
    return read(std::type_identity<T>());
  }

 private:
  template <class T>
  const T& held() const {
    require(std::holds_alternative<T>(value), "it has the wrong type");
    return std::get<T>(value);
  }

  template <class T>
  T read(std::type_identity<T>) const {
    if constexpr (std::is_floating_point_v<T>) {
      return std::holds_alternative<int64_t>(value) ? T(held<int64_t>()) : T(held<double>());
    } else if constexpr (std::is_integral_v<T> && !std::is_same_v<T, bool>) {
      require(std::in_range<T>(held<int64_t>()), "it is out of range");
      return T(held<int64_t>());
    } else {
      return held<T>();
    }
  }

  // An array of any rank, flat. None is an empty one.
  template <class T>
  std::span<T> read(std::type_identity<std::span<T>>) const {
    if (is_none()) return {};
    return {held<Array>().as<T>(), held<Array>().size};
  }

  template <class T>
  Grid<T> read(std::type_identity<Grid<T>>) const {
    const Array& array = held<Array>();
    require(array.shape.size() == 2, "an array has the wrong shape");
    return {array.as<T>(), array.shape[0], array.shape[1]};
  }

  template <class T>
  std::optional<T> read(std::type_identity<std::optional<T>>) const {
    return is_none() ? std::nullopt : std::optional(as<T>());
  }

  template <class T>
  std::vector<T> read(std::type_identity<std::vector<T>>) const {
    std::vector<T> items;
    for (const Argument& item : held<List>()) items.push_back(item.as<T>());
    return items;
  }

  // For a list whose items differ in type.
  List read(std::type_identity<List>) const { return held<List>(); }

  Module read(std::type_identity<Module>) const {
    const List& parts = held<List>();
    require(parts.size() == 3, "a module is a name, a matrix and a bias");
    return {parts[0].as<std::string>(), *parts[1].as<const Matrix*>(), parts[2].as<Floats>()};
  }
};

// An op's inputs and outputs, in the order of its class in graph/ops/, and all else by name.
struct Arguments {
  std::vector<Rows> inputs, outputs;
  std::map<std::string, Argument> named;

  Rows input(size_t i) const {
    require(i < inputs.size(), "an input is missing");
    return inputs[i];
  }
  std::optional<Rows> optional_input(size_t i) const {
    return i < inputs.size() ? std::optional(inputs[i]) : std::nullopt;
  }
  Rows output(size_t i) const {
    require(i < outputs.size(), "an output is missing");
    return outputs[i];
  }

  template <class T>
  T get(const std::string& name) const {
    try {
      const auto found = named.find(name);
      require(found != named.end(), "it is missing");
      return found->second.as<T>();
    } catch (const std::invalid_argument& error) {
      throw std::invalid_argument("argument '" + name + "': " + error.what());
    }
  }
};

// Checks an op's shapes, and appends one launch.
using RecordOp = void (*)(Recording& to, const Arguments& given);

// An op's file defines one of these at namespace scope, which makes the op known by its name.
struct Registration {
  Registration(const char* name, RecordOp record);
};

// Throws std::invalid_argument, with the name before any message of the op's.
void record_op(const std::string& name, Recording& to, const Arguments& given);

}  // namespace playhead
