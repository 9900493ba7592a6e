// A parameter's scalars for one pass, worked out in double precision.
#pragma once

#include <cmath>

#include "step.h"

namespace fastkl::FASTKL_ISA {

template <class T>
struct Scalars {
  bool has_grad;  // whether this step has a gradient for the parameter
  bool fresh_moments;
  T lr, beta1, beta2, one_minus_beta1, one_minus_beta2, eps, weight_decay, grad_scale;
  T prior, samples, per_sample, floor, decay_factor, per_lr;
  // Adam's 1 − βᵗ and its inverse, before and after this pass. Before any update both are 0.
  T bias2_before, unbias1_before, unbias2_before, unbias1, unbias2;
  T mixing, correction, retention, acceleration, persistence, rate, spread;
  // CorrectedAdam's 1 − β₁, which is larger while its momentum builds up.
  T own_share;

  Scalars() = default;
  Scalars(const GroupScalars& s, double loss_scale, double before, double after, bool has_grad)
      : has_grad(has_grad), fresh_moments(s.fresh_moments), lr(s.lr), beta1(s.beta1),
        beta2(s.beta2), one_minus_beta1(1 - s.beta1), one_minus_beta2(1 - s.beta2), eps(s.eps),
        weight_decay(s.weight_decay), grad_scale(s.grad_scale / loss_scale), prior(s.prior),
        samples(s.samples), per_sample(1 / s.samples), floor(s.prior / s.samples),
        decay_factor(1 - s.lr * s.weight_decay), per_lr(s.lr > 0 ? 1 / s.lr : 0),
        bias2_before(bias(s.beta2, before)), unbias1_before(unbias(s.beta1, before)),
        unbias2_before(unbias(s.beta2, before)), unbias1(unbias(s.beta1, after)),
        unbias2(unbias(s.beta2, after)), mixing(s.mixing), correction(s.correction),
        retention(s.retention), acceleration(s.acceleration), persistence(s.persistence),
        rate(s.rate), spread(s.spread), own_share(corrected_share(s, before)) {}

 private:
  static double corrected_share(const GroupScalars& s, double t) {
    const double share = 1 - s.beta1;
    const double unbiased = share / (share + s.beta1 * bias(1 - s.rate * share, s.spread * t));
    return std::fmin(unbiased, std::fmax(share, s.longest_own_step / std::fmax(s.lr, 1e-30)));
  }
  static double bias(double beta, double t) { return 1 - std::pow(beta, t); }
  static double unbias(double beta, double t) { return t > 0 ? 1 / bias(beta, t) : 0; }
};

}  // namespace fastkl::FASTKL_ISA
