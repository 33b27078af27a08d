#pragma once

#include "tests/support/table.h"
#include "tests/support/training.h"

namespace spillway::test {

constexpr double kGradientError = 2e-5;  // Of a tensor's largest element, between two fp32 computations.
constexpr double kGradientNoise = 2e-8;

// What transformers computed for a model of tests/fixtures/models, of the names with that prefix.
Tensors expected_of(const std::string& model, const std::string& prefix);

// All their elements in one row.
Table joined(const Tensors& tensors);

}  // namespace spillway::test
