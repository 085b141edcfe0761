memory_bytes: 85899345920
memory_bytes_per_s: 2039e9
bfloat16_flops: 312e12
int8_flops: 624e12
link_bytes_per_s: 300e9
host_bytes_per_s: 32e9
borrows: h100
operators:
  # 23 timings: median error 4%, p90 13%
  all_reduce.2: {launch_us: 5.18, compute_share: 0.7, bandwidth_share: 0.615, depth_bytes: 1, shuffle_bytes: 1.19}
  # 23 timings: median error 3%, p90 11%
  all_reduce.4: {launch_us: 4.99, compute_share: 0.7, bandwidth_share: 0.483, depth_bytes: 1, shuffle_bytes: 1.71e+03}
  # 23 timings: median error 4%, p90 24%
  all_reduce.8: {launch_us: 5.42, compute_share: 0.7, bandwidth_share: 0.444, depth_bytes: 1, shuffle_bytes: 3e+03}
  # 285 timings: median error 12%, p90 24%
  decode_attention.bfloat16: {launch_us: 17.6, compute_share: 0.0366, bandwidth_share: 0.504, depth_bytes: 3.58e+05, shuffle_bytes: 0.0258}
  # 24 timings: median error 2%, p90 17%
  decode_recurrence.bfloat16: {launch_us: 9.81, compute_share: 0.701, bandwidth_share: 1, depth_bytes: 1, shuffle_bytes: 0.333}
  # 382 timings: median error 9%, p90 27%
  experts.bfloat16: {launch_us: 39.6, compute_share: 0.406, bandwidth_share: 0.808, depth_bytes: 0.419, shuffle_bytes: 11.3}
  # 208 timings: median error 7%, p90 21%
  prefill_attention.bfloat16: {launch_us: 13, compute_share: 0.631, bandwidth_share: 0.191, depth_bytes: 8.67e+04, shuffle_bytes: 3.22}
  # 644 timings: median error 6%, p90 18%
  product.bfloat16: {launch_us: 5.56, compute_share: 0.788, bandwidth_share: 0.74, depth_bytes: 315, shuffle_bytes: 1.86}
  # 198 timings: median error 10%, p90 29%
  spread_experts.bfloat16: {launch_us: 27.3, compute_share: 0.0887, bandwidth_share: 0.606, depth_bytes: 18.5, shuffle_bytes: 47.3}
