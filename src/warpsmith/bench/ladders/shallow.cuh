// A network with one hidden layer, trained by SGD on the mean squared error. INPUTS, HIDDEN and
// BATCH are defined when it is compiled. This header serves the CPU and the GPU.
//
//   h[i,j]  = max(sum over k of x[i,k] * w1[j,k] + b1[j], 0)
//   e[i]    = 2 / BATCH * (sum over j of h[i,j] * w2[j] + b2 - target[i])    the loss's gradient
//   dz[i,j] = e[i] * w2[j] where h[i,j] > 0, and otherwise 0
//   dw1[j,k] = sum over i of dz[i,j] * x[i,k]        db1[j] = sum over i of dz[i,j]
//   dw2[j]   = sum over i of e[i] * h[i,j]           db2    = sum over i of e[i]
#pragma once

// The parameters lie in one array, and so do their gradients. These are the parts' offsets.
constexpr int W1 = 0, B1 = HIDDEN * INPUTS, W2 = B1 + HIDDEN, B2 = W2 + HIDDEN, PARAMETERS = B2 + 1;
