#include "blocks/norm.h"

#include "blocks/layer.h"

namespace bitsmith {

Norm::Norm(Layer& layer, const std::string& path, int64_t width, NormOptions options)
    : gain_(layer.declare({.role = path + ".weight", .cols = width, .gain = options.gain, .mean = 1})),
      epsilon_(options.epsilon) {}

}  // namespace bitsmith
