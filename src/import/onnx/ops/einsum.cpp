// Einsum multiplies its operands in pairs, from the left. Each pair is one `contract` between two views.
#include <algorithm>
#include <cctype>

#include "import/onnx/ops/families.hpp"

namespace ferrule::onnx {
namespace {

/// Letters are their own codes. The axes that an ellipsis stands for count back from -1, so that they align at the end.
using Labels = Ints;
using Extents = std::map<Int, Expr>;

struct Term {
  Value value;
  Labels labels;
};

bool has(const Labels& labels, Int label) { return std::ranges::count(labels, label) > 0; }

template <class Predicate>
Labels those(Labels labels, Predicate is_kept) {
  std::erase_if(labels, std::not_fn(is_kept));
  return labels;
}

/// `ellipsis_length` is given how many letters there are.
template <class Length>
Labels parse_labels(Text text, Length ellipsis_length) {
  const std::size_t dots = text.find("...");
  Labels labels;
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (i == dots) {
      labels = joined(labels, axes_between(-ellipsis_length(std::ssize(text) - 3), 0));
      i += 2;
    } else if (std::isalpha(static_cast<unsigned char>(text[i]))) {
      labels.push_back(text[i]);
    } else {
      fail("the equation has the malformed term '{}'", text);
    }
  }
  return labels;
}

Shape shape_of(const Labels& labels, const Extents& extents) {
  Shape shape;
  for (const Int label : labels) shape.push_back(extents.at(label));
  return shape;
}

/// Reorders the axes. A label that the term has twice selects a diagonal.
Value arranged(Builder& b, const Term& term, const Labels& labels, const Extents& extents) {
  Ints places;
  for (const Int label : term.labels) places.push_back(std::ranges::find(labels, label) - labels.begin());
  if (labels.size() == term.labels.size()) return transpose(b, term.value, inverse_of(places));
  View how{.shape = shape_of(labels, extents)};
  for (const Int place : places) how.index.push_back(coordinates_of(how.shape)[place]);
  return view(b, term.value, how);
}

/// Leaves each needed label once, and sums over the others.
Term simplified(Builder& b, const Term& term, const Labels& needed, const Extents& extents) {
  Labels kept;
  Labels summed;
  for (const Int label : term.labels) {
    if (!has(kept, label) && !has(summed, label)) (has(needed, label) ? kept : summed).push_back(label);
  }
  const Value x = arranged(b, term, joined(kept, summed), extents);
  return {reduce(b, Scalar::add, x, axes_between(-std::ssize(summed), 0)), kept};
}

Term multiplied(Builder& b, Term left, Term right, const Labels& needed, const Extents& extents) {
  left = simplified(b, left, joined(needed, right.labels), extents);
  right = simplified(b, right, joined(needed, left.labels), extents);
  const Labels shared = those(left.labels, [&](Int label) { return has(right.labels, label); });
  const Labels batch = those(shared, [&](Int label) { return has(needed, label); });
  const Labels depth = those(shared, [&](Int label) { return !has(needed, label); });
  const Labels rows = those(left.labels, [&](Int label) { return !has(shared, label); });
  const Labels columns = those(right.labels, [&](Int label) { return !has(shared, label); });
  const auto matrices = [&](const Term& term, const Labels& down, const Labels& across) {
    const Shape matrix{sym::product(shape_of(down, extents)), sym::product(shape_of(across, extents))};
    const Value x = arranged(b, term, joined(joined(batch, down), across), extents);
    return reshape(b, x, joined(shape_of(batch, extents), matrix));
  };
  const Value lhs = matrices(left, rows, depth);
  const Value rhs = matrices(right, depth, columns);
  const Labels labels = joined(joined(batch, rows), columns);
  return {reshape(b, depth.empty() ? mul(b, lhs, rhs) : matmul(b, lhs, rhs), shape_of(labels, extents)), labels};
}

Item einsum(Call& call) {
  Builder& b = call.b;
  std::string equation(call.text("equation"));
  std::erase(equation, ' ');
  const std::size_t arrow = equation.find("->");
  Text rest = Text(equation).substr(0, arrow);
  if (std::ranges::count(rest, ',') + 1 != static_cast<Int>(call.input_count())) {
    fail("the equation '{}' is not one for {} inputs", equation, call.input_count());
  }
  std::vector<Term> terms;
  Extents extents;
  Labels all;
  for (const Value x : call.inputs()) {
    const Text text = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(text.size() + 1, rest.size()));
    const Labels labels = parse_labels(text, [&](Int letters) { return x->rank() - letters; });
    if (std::ssize(labels) != x->rank()) fail("the term '{}' does not fit {}", text, to_string(x->type));
    for (int axis = 0; axis < x->rank(); ++axis) {
      Expr& extent = extents.emplace(labels[axis], 1).first->second;
      extent = broadcast_shapes(b, {extent}, {x->extent(axis)}).front();
    }
    terms.push_back({x, labels});
    all = joined(all, labels);
  }
  for (Term& term : terms) term.value = broadcast_to(b, term.value, shape_of(term.labels, extents));

  Labels output;
  if (arrow == std::string::npos) {
    for (const auto& [label, extent] : extents) {
      if (label < 0 || std::ranges::count(all, label) == 1) output.push_back(label);
    }
  } else {
    output =
        parse_labels(Text(equation).substr(arrow + 2), [&](Int) { return all.empty() ? 0 : -std::ranges::min(all); });
  }
  for (const Int label : output) {
    if (!has(all, label) || std::ranges::count(output, label) > 1) fail("the result of '{}' is malformed", equation);
  }

  Term result = terms.front();
  for (std::size_t i = 1; i < terms.size(); ++i) {
    Labels needed = output;
    for (std::size_t later = i + 1; later < terms.size(); ++later) needed = joined(needed, terms[later].labels);
    result = multiplied(b, result, terms[i], needed, extents);
  }
  return arranged(b, simplified(b, result, output, extents), output, extents);
}

}  // namespace

OpRows einsum_ops() { return {{"Einsum", einsum}}; }

}  // namespace ferrule::onnx
