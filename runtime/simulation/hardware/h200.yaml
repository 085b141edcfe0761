memory_bytes: 151397597184
memory_bytes_per_s: 4800e9
bfloat16_flops: 989e12
fp8_flops: 1978e12
int8_flops: 1978e12
link_bytes_per_s: 450e9
host_bytes_per_s: 64e9
operators:
  # 23 timings: median error 4%, p90 9%
  all_reduce.2: {launch_us: 2.45, compute_share: 0.7, bandwidth_share: 0.683, depth_bytes: 1, shuffle_bytes: 140}
  # 23 timings: median error 3%, p90 7%
  all_reduce.4: {launch_us: 2.55, compute_share: 0.7, bandwidth_share: 0.527, depth_bytes: 1, shuffle_bytes: 1.3e+03}
  # 23 timings: median error 4%, p90 14%
  all_reduce.8: {launch_us: 2.9, compute_share: 0.7, bandwidth_share: 0.618, depth_bytes: 1, shuffle_bytes: 3.57e+03}
  # 790 timings: median error 7%, p90 21%
  decode_attention.bfloat16: {launch_us: 9.14, compute_share: 1.3, bandwidth_share: 0.844, depth_bytes: 3.12e+05, shuffle_bytes: 52.4}
  # 790 timings: median error 6%, p90 24%
  decode_attention.fp8: {launch_us: 12.3, compute_share: 1.03, bandwidth_share: 0.501, depth_bytes: 3.41e+05, shuffle_bytes: 58.1}
  # 183 timings: median error 6%, p90 15%
  decode_mla.bfloat16: {launch_us: 14.5, compute_share: 0.641, bandwidth_share: 0.866, depth_bytes: 4.57e+05, shuffle_bytes: 4.16}
  # 54 timings: median error 9%, p90 38%
  decode_recurrence.bfloat16: {launch_us: 4.66, compute_share: 0.7, bandwidth_share: 0.916, depth_bytes: 1, shuffle_bytes: 139}
  # 260 timings: median error 8%, p90 24%
  experts.bfloat16: {launch_us: 20.4, compute_share: 0.529, bandwidth_share: 0.821, depth_bytes: 0.378, shuffle_bytes: 11.3}
  # 335 timings: median error 8%, p90 19%
  experts.fp8_block: {launch_us: 28.2, compute_share: 0.376, bandwidth_share: 0.824, depth_bytes: 2.38, shuffle_bytes: 12.8}
  # 66 timings: median error 8%, p90 28%
  experts.mxfp4: {launch_us: 22.9, compute_share: 0.262, bandwidth_share: 0.215, depth_bytes: 0.744, shuffle_bytes: 0.114}
  # 508 timings: median error 13%, p90 41%
  prefill_attention.bfloat16: {launch_us: 10.8, compute_share: 0.656, bandwidth_share: 0.814, depth_bytes: 3.85e+04, shuffle_bytes: 8.91}
  # 508 timings: median error 12%, p90 43%
  prefill_attention.fp8: {launch_us: 11, compute_share: 0.405, bandwidth_share: 0.73, depth_bytes: 3.88e+04, shuffle_bytes: 7.83}
  # 84 timings: median error 4%, p90 12%
  prefill_mla.bfloat16: {launch_us: 11.7, compute_share: 0.19, bandwidth_share: 1, depth_bytes: 1, shuffle_bytes: 11.3}
  # 84 timings: median error 3%, p90 10%
  prefill_mla.fp8: {launch_us: 17.6, compute_share: 0.0981, bandwidth_share: 0.971, depth_bytes: 1, shuffle_bytes: 12.6}
  # 102 timings: median error 25%, p90 55%
  prefill_recurrence.bfloat16: {launch_us: 25.1, compute_share: 0.0313, bandwidth_share: 0.249, depth_bytes: 1, shuffle_bytes: 0.205}
  # 644 timings: median error 7%, p90 19%
  product.bfloat16: {launch_us: 3.58, compute_share: 0.747, bandwidth_share: 0.863, depth_bytes: 473, shuffle_bytes: 0.0369}
  # 644 timings: median error 9%, p90 28%
  product.fp8: {launch_us: 5.2, compute_share: 0.641, bandwidth_share: 0.774, depth_bytes: 899, shuffle_bytes: 1.99}
  # 644 timings: median error 12%, p90 30%
  product.fp8_block: {launch_us: 5.28, compute_share: 0.609, bandwidth_share: 0.774, depth_bytes: 460, shuffle_bytes: 1.5}
  # 132 timings: median error 12%, p90 50%
  spread_experts.bfloat16: {launch_us: 26.2, compute_share: 0.103, bandwidth_share: 0.613, depth_bytes: 46.5, shuffle_bytes: 0.0358}
  # 198 timings: median error 9%, p90 30%
  spread_experts.fp8_block: {launch_us: 33.1, compute_share: 0.112, bandwidth_share: 0.71, depth_bytes: 14, shuffle_bytes: 1.9}
  # 33 timings: median error 5%, p90 18%
  spread_experts.mxfp4: {launch_us: 43.5, compute_share: 0.299, bandwidth_share: 0.174, depth_bytes: 0.933, shuffle_bytes: 65.7}
