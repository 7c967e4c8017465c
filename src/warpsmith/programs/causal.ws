# Causal attention.
S[b,h,i,j] = sum[d](Q[b,h,i,d] * K[b,h,j,d]) / sqrt(size(d))
T[b,h,i,j] = where(j <= i, S[b,h,i,j], -inf)
M[b,h,i]   = max[j](T[b,h,i,j])
E[b,h,i,j] = exp(T[b,h,i,j] - M[b,h,i])
Z[b,h,i]   = sum[j](E[b,h,i,j])
O[b,h,i,e] = sum[j](E[b,h,i,j] / Z[b,h,i] * V[b,h,j,e])
