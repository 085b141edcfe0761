memory_bytes: 85899345920
memory_bytes_per_s: 3350e9
bfloat16_flops: 989e12
fp8_flops: 1978e12
int8_flops: 1978e12
link_bytes_per_s: 450e9
host_bytes_per_s: 64e9
operators:
  # 23 timings: median error 4%, p90 8%
  all_reduce.2: {launch_us: 2.51, compute_share: 0.7, bandwidth_share: 0.688, depth_bytes: 1, shuffle_bytes: 161}
  # 23 timings: median error 3%, p90 7%
  all_reduce.4: {launch_us: 2.52, compute_share: 0.7, bandwidth_share: 0.527, depth_bytes: 1, shuffle_bytes: 1.49e+03}
  # 23 timings: median error 7%, p90 16%
  all_reduce.8: {launch_us: 3.17, compute_share: 0.7, bandwidth_share: 0.587, depth_bytes: 1, shuffle_bytes: 3.22e+03}
  # 790 timings: median error 5%, p90 22%
  decode_attention.bfloat16: {launch_us: 9.04, compute_share: 1, bandwidth_share: 0.885, depth_bytes: 2.19e+05, shuffle_bytes: 29.2}
  # 790 timings: median error 6%, p90 24%
  decode_attention.fp8: {launch_us: 12.3, compute_share: 0.956, bandwidth_share: 0.629, depth_bytes: 2.39e+05, shuffle_bytes: 37.9}
  # 183 timings: median error 6%, p90 17%
  decode_mla.bfloat16: {launch_us: 13.6, compute_share: 0.737, bandwidth_share: 0.861, depth_bytes: 4.38e+05, shuffle_bytes: 3.54}
  # 54 timings: median error 4%, p90 27%
  decode_recurrence.bfloat16: {launch_us: 4.49, compute_share: 0.7, bandwidth_share: 0.895, depth_bytes: 1, shuffle_bytes: 1.44}
  # 259 timings: median error 8%, p90 29%
  experts.bfloat16: {launch_us: 18, compute_share: 0.447, bandwidth_share: 0.812, depth_bytes: 2.89, shuffle_bytes: 8.09}
  # 326 timings: median error 6%, p90 15%
  experts.fp8_block: {launch_us: 24.8, compute_share: 0.336, bandwidth_share: 0.863, depth_bytes: 2.03, shuffle_bytes: 9.35}
  # 66 timings: median error 6%, p90 26%
  experts.mxfp4: {launch_us: 21.4, compute_share: 0.226, bandwidth_share: 0.216, depth_bytes: 0.719, shuffle_bytes: 0.0703}
  # 508 timings: median error 12%, p90 38%
  prefill_attention.bfloat16: {launch_us: 10.9, compute_share: 0.67, bandwidth_share: 0.54, depth_bytes: 2.69e+04, shuffle_bytes: 6.38}
  # 508 timings: median error 13%, p90 41%
  prefill_attention.fp8: {launch_us: 11.1, compute_share: 0.409, bandwidth_share: 0.568, depth_bytes: 2.71e+04, shuffle_bytes: 5.62}
  # 84 timings: median error 3%, p90 11%
  prefill_mla.bfloat16: {launch_us: 11.7, compute_share: 0.191, bandwidth_share: 1, depth_bytes: 1, shuffle_bytes: 8.91}
  # 84 timings: median error 2%, p90 6%
  prefill_mla.fp8: {launch_us: 17.8, compute_share: 0.1, bandwidth_share: 1, depth_bytes: 1, shuffle_bytes: 10.1}
  # 102 timings: median error 7%, p90 20%
  prefill_recurrence.bfloat16: {launch_us: 27.5, compute_share: 0.288, bandwidth_share: 0.499, depth_bytes: 8.24e+04, shuffle_bytes: 41}
  # 644 timings: median error 6%, p90 14%
  product.bfloat16: {launch_us: 3.29, compute_share: 0.761, bandwidth_share: 0.859, depth_bytes: 395, shuffle_bytes: 0.0904}
  # 644 timings: median error 8%, p90 25%
  product.fp8: {launch_us: 5.04, compute_share: 0.639, bandwidth_share: 0.799, depth_bytes: 655, shuffle_bytes: 1.52}
  # 644 timings: median error 8%, p90 30%
  product.fp8_block: {launch_us: 4.72, compute_share: 0.671, bandwidth_share: 0.81, depth_bytes: 362, shuffle_bytes: 1.6}
  # 132 timings: median error 12%, p90 43%
  spread_experts.bfloat16: {launch_us: 26.9, compute_share: 0.0866, bandwidth_share: 0.683, depth_bytes: 33.3, shuffle_bytes: 0.0279}
  # 198 timings: median error 10%, p90 30%
  spread_experts.fp8_block: {launch_us: 31.5, compute_share: 0.0985, bandwidth_share: 0.768, depth_bytes: 11, shuffle_bytes: 2.19}
  # 33 timings: median error 5%, p90 17%
  spread_experts.mxfp4: {launch_us: 45.8, compute_share: 0.209, bandwidth_share: 0.19, depth_bytes: 0.872, shuffle_bytes: 49.3}
