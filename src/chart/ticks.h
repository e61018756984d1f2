#pragma once

#include <string>
#include <vector>

// Round numbers for an axis.
namespace bitsmith {

// Multiples of 1, 2 or 5 times a power of ten between the two values: three to eight of them.
std::vector<double> linear_ticks(double least, double most);
// The same for a logarithmic axis. Both values are positive.
std::vector<double> logarithmic_ticks(double least, double most);
// Rounded to this many significant digits, and never with an exponent: "0.002", "130".
std::string plain_number(double value, int digits);

}  // namespace bitsmith
