#include "plan/plan_report.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>

#include "base/table.h"
#include "base/units.h"
#include "chart/svg.h"
#include "chart/ticks.h"

namespace bitsmith {

namespace {

double bits_each(int64_t bytes, int64_t parameters) {
  return 8 * static_cast<double>(bytes) / static_cast<double>(parameters);
}
double per_billion(double kl, int64_t parameters) { return 1e9 * kl / static_cast<double>(parameters); }
int stored_bits(const TensorChoice& choice) { return choice.spec ? choice.spec->bits : kUnquantizedBits; }

// The tensors of one role, such as every o_proj.
struct RoleRow {
  std::string label;
  std::vector<const PlannedTensor*> tensors;
};

// In the order in which the model uses them.
std::vector<RoleRow> rows_by_role(const Plan& plan) {
  std::vector<RoleRow> rows;
  std::map<std::string_view, size_t> places;
  for (const PlannedTensor& planned : plan.tensors) {
    const TensorInfo& tensor = planned.choice.tensor;
    const auto [place, added] = places.try_emplace(tensor.role, rows.size());
    RoleRow& row = added ? rows.emplace_back() : rows[place->second];
    row.label = class_name(tensor.tensor_class);
    if (tensor.layer != kOutsideLayers) row.label += " " + tensor.name.substr(tensor.name.rfind('.') + 1);
    row.tensors.push_back(&planned);
  }
  return rows;
}

std::vector<std::string> sensitivity_cells(const RoleRow& row) {
  int64_t parameters = 0;
  int64_t bytes = 0;
  double probe_kl = 0;
  double predicted_kl = 0;
  for (const PlannedTensor* tensor : row.tensors) {
    parameters += tensor->choice.tensor.parameters();
    bytes += tensor->choice.bytes();
    probe_kl += tensor->probe_kl;
    predicted_kl += tensor->predicted_kl;
  }
  const auto [narrowest, widest] =
      std::ranges::minmax(row.tensors, {}, [](const auto* tensor) { return stored_bits(tensor->choice); });
  std::string widths = std::to_string(stored_bits(narrowest->choice));
  if (stored_bits(widest->choice) != stored_bits(narrowest->choice))
    widths += fmt::format(" to {}", stored_bits(widest->choice));
  const int worst = std::ranges::max(row.tensors, {}, &PlannedTensor::probe_kl)->choice.tensor.layer;
  return {row.label,
          format_count(parameters),
          fmt::format("{:.6f}", probe_kl),
          fmt::format("{:.4f}", per_billion(probe_kl, parameters)),
          worst == kOutsideLayers ? "" : std::to_string(worst),
          widths,
          fmt::format("{:.2f}", bits_each(bytes, parameters)),
          fmt::format("{:.6f}", predicted_kl)};
}

// From pale yellow at 0 to red at 1; dark text stays readable on all of them.
std::string heat_colour(double share) {
  const auto mix = [share](double from, double to) { return std::lround(std::lerp(from, to, share)); };
  return fmt::format("#{:02x}{:02x}{:02x}", mix(255, 235), mix(250, 80), mix(215, 45));
}

double heat_of(const PlannedTensor& tensor) { return per_billion(tensor.probe_kl, tensor.choice.tensor.parameters()); }

}  // namespace

Json plan_summary_json(const Plan& plan) {
  Json json;
  json["budget_bytes"] = plan.budget;
  json["bytes"] = plan.bytes;
  json["bits_per_weight"] = bits_each(plan.bytes, plan.parameters);
  json["decode_bytes_per_token"] = plan.decode_bytes;
  json["predicted_kl"] = plan.predicted_kl();
  json["probes"] = plan.probes;
  json["probe_bits"] = plan.probe_bits;
  json["scored_tokens"] = plan.scored_tokens;
  return json;
}

Json plan_json(const Plan& plan) {
  Json json = plan_summary_json(plan);
  json["measurements_cached"] = plan.measurements_cached;
  for (const auto& [choice, probe_kl, predicted_kl] : plan.tensors) {
    Json& entry = json["tensors"].emplace_back();
    entry["name"] = choice.tensor.name;
    entry["class"] = class_name(choice.tensor.tensor_class);
    entry["parameters"] = choice.tensor.parameters();
    entry["bits"] = stored_bits(choice);
    if (choice.spec) entry["group_size"] = choice.spec->group;
    entry["probe_kl"] = probe_kl;
    entry["predicted_kl"] = predicted_kl;
  }
  json["recipe"] = recipe_json(plan.recipe);
  return json;
}

std::string plan_text(const Plan& plan) {
  Table table{{"tensors", "weights", fmt::format("KL at {} bits", plan.probe_bits), "per 10^9 weights", "worst layer",
               "bits", "with scales", "predicted KL"}};
  for (const RoleRow& row : rows_by_role(plan)) table.push_back(sensitivity_cells(row));
  return fmt::format(
      "Sensitivity under {}, from {} probes of {} scored tokens\n{}\n"
      "Size: {} ({} bytes), {:.3f} bits per weight, {:.2f}% of the budget\n"
      "A decoded token reads {}\nPredicted KL on the calibration text: {:.5f}; judge the result with 'bitsmith eval'\n",
      method_name(plan.recipe.method), plan.probes, format_count(plan.scored_tokens), format_table(table),
      format_size(plan.bytes), format_count(plan.bytes), bits_each(plan.bytes, plan.parameters),
      100 * static_cast<double>(plan.bytes) / static_cast<double>(plan.budget), format_size(plan.decode_bytes),
      plan.predicted_kl());
}

std::string plan_chart(const Plan& plan) {
  constexpr double kLeft = 190, kTop = 84, kCell = 22;
  constexpr int kLegendSteps = 8;
  const auto rows = rows_by_role(plan);
  const int layers = 1 + std::ranges::max(plan.tensors, {}, [](const auto& tensor) {
                           return tensor.choice.tensor.layer;
                         }).choice.tensor.layer;
  const double most = std::max(heat_of(std::ranges::max(plan.tensors, {}, heat_of)), 1e-12);
  const double least = std::clamp(heat_of(std::ranges::min(plan.tensors, {}, heat_of)), most / 1e4, most / 2);

  Svg svg(std::max(kLeft + kCell * (layers + 1), 620.0), kTop + kCell * static_cast<double>(rows.size() + 3),
          "Sensitivity by layer and class");
  svg.text(16, 46,
           fmt::format("Colour: KL for each 10^9 weights at {} bits, on a logarithmic scale. Number: the bits chosen.",
                       plan.probe_bits));
  svg.text(kLeft - 8, kTop - 6, "layer", Svg::Anchor::kEnd, 10);
  for (int layer = 0; layer < layers; ++layer)
    svg.text(kLeft + kCell * (layer + 0.5), kTop - 6, std::to_string(layer), Svg::Anchor::kMiddle, 10);
  double y = kTop;
  for (const RoleRow& row : rows) {
    svg.text(kLeft - 8, y + 15, row.label, Svg::Anchor::kEnd);
    for (const PlannedTensor* planned : row.tensors) {
      const TensorInfo& tensor = planned->choice.tensor;
      const bool outside = tensor.layer == kOutsideLayers;
      const double x = kLeft + (outside ? 0 : kCell * tensor.layer);
      const double width = (outside ? kCell * layers : kCell) - 1;
      svg.box(x, y, width, kCell - 1,
              heat_colour(std::log(std::max(heat_of(*planned), least) / least) / std::log(most / least)),
              fmt::format("{}: KL {:.3g}", tensor.name, planned->probe_kl));
      svg.text(x + width / 2, y + 15, std::to_string(stored_bits(planned->choice)), Svg::Anchor::kMiddle, 11);
    }
    y += kCell;
  }
  y += kCell;
  for (int step = 0; step < kLegendSteps; ++step)
    svg.box(kLeft + kCell * step, y, kCell, 12, heat_colour(step / (kLegendSteps - 1.0)));
  svg.text(kLeft - 8, y + 10, plain_number(least, 2), Svg::Anchor::kEnd);
  svg.text(kLeft + kCell * kLegendSteps + 8, y + 10, plain_number(most, 2));
  return svg.finish();
}

}  // namespace bitsmith
