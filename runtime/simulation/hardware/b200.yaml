memory_bytes: 193273528320
memory_bytes_per_s: 7700e9
bfloat16_flops: 2250e12
fp8_flops: 4500e12
int8_flops: 4500e12
fp4_flops: 9000e12
link_bytes_per_s: 900e9
host_bytes_per_s: 64e9
operators:
  # 23 timings: median error 5%, p90 12%
  all_reduce.2: {launch_us: 3.91, compute_share: 0.7, bandwidth_share: 0.594, depth_bytes: 1, shuffle_bytes: 771}
  # 23 timings: median error 2%, p90 9%
  all_reduce.4: {launch_us: 4.29, compute_share: 0.7, bandwidth_share: 0.467, depth_bytes: 1, shuffle_bytes: 3.09e+03}
  # 23 timings: median error 3%, p90 23%
  all_reduce.8: {launch_us: 4.55, compute_share: 0.7, bandwidth_share: 0.485, depth_bytes: 1, shuffle_bytes: 5.74e+03}
  # 790 timings: median error 5%, p90 21%
  decode_attention.bfloat16: {launch_us: 7.75, compute_share: 0.974, bandwidth_share: 0.931, depth_bytes: 4.38e+05, shuffle_bytes: 17.5}
  # 790 timings: median error 6%, p90 17%
  decode_attention.fp8: {launch_us: 14.7, compute_share: 0.852, bandwidth_share: 0.885, depth_bytes: 3.76e+05, shuffle_bytes: 25.7}
  # 183 timings: median error 10%, p90 24%
  decode_mla.bfloat16: {launch_us: 10.7, compute_share: 2, bandwidth_share: 0.595, depth_bytes: 9.64e+05, shuffle_bytes: 4.65}
  # 183 timings: median error 10%, p90 24%
  decode_mla.fp8: {launch_us: 10.3, compute_share: 0.613, bandwidth_share: 0.651, depth_bytes: 6.91e+05, shuffle_bytes: 5.11}
  # 54 timings: median error 4%, p90 8%
  decode_recurrence.bfloat16: {launch_us: 5.59, compute_share: 0.7, bandwidth_share: 0.795, depth_bytes: 1, shuffle_bytes: 1.26}
  # 256 timings: median error 12%, p90 42%
  experts.bfloat16: {launch_us: 14.6, compute_share: 0.242, bandwidth_share: 0.838, depth_bytes: 19.7, shuffle_bytes: 3}
  # 380 timings: median error 14%, p90 31%
  experts.fp8_block: {launch_us: 25.5, compute_share: 0.201, bandwidth_share: 0.749, depth_bytes: 8.26, shuffle_bytes: 16.4}
  # 66 timings: median error 9%, p90 31%
  experts.mxfp4: {launch_us: 16.5, compute_share: 1.27, bandwidth_share: 0.697, depth_bytes: 0.333, shuffle_bytes: 20.9}
  # 255 timings: median error 10%, p90 24%
  experts.nvfp4: {launch_us: 16.6, compute_share: 0.567, bandwidth_share: 0.848, depth_bytes: 0.339, shuffle_bytes: 10.4}
  # 508 timings: median error 15%, p90 37%
  prefill_attention.bfloat16: {launch_us: 9.85, compute_share: 0.621, bandwidth_share: 1, depth_bytes: 7.29e+04, shuffle_bytes: 8.41}
  # 508 timings: median error 13%, p90 36%
  prefill_attention.fp8: {launch_us: 16.4, compute_share: 0.371, bandwidth_share: 0.725, depth_bytes: 7.87e+04, shuffle_bytes: 12.6}
  # 84 timings: median error 4%, p90 14%
  prefill_mla.bfloat16: {launch_us: 13.2, compute_share: 0.643, bandwidth_share: 0.126, depth_bytes: 7.74e+04, shuffle_bytes: 6.76}
  # 84 timings: median error 4%, p90 13%
  prefill_mla.fp8: {launch_us: 19.7, compute_share: 0.422, bandwidth_share: 0.051, depth_bytes: 7.08e+04, shuffle_bytes: 10.6}
  # 102 timings: median error 3%, p90 10%
  prefill_recurrence.bfloat16: {launch_us: 31.6, compute_share: 0.0514, bandwidth_share: 0.217, depth_bytes: 2.87e+05, shuffle_bytes: 31.1}
  # 644 timings: median error 7%, p90 22%
  product.bfloat16: {launch_us: 2.99, compute_share: 0.672, bandwidth_share: 0.782, depth_bytes: 764, shuffle_bytes: 0.00931}
  # 644 timings: median error 8%, p90 23%
  product.fp8: {launch_us: 5.76, compute_share: 0.559, bandwidth_share: 0.681, depth_bytes: 679, shuffle_bytes: 2.36}
  # 644 timings: median error 7%, p90 21%
  product.fp8_block: {launch_us: 7.04, compute_share: 0.674, bandwidth_share: 0.79, depth_bytes: 586, shuffle_bytes: 2.07}
  # 644 timings: median error 12%, p90 25%
  product.nvfp4: {launch_us: 4.91, compute_share: 0.467, bandwidth_share: 0.616, depth_bytes: 537, shuffle_bytes: 1.56}
  # 131 timings: median error 13%, p90 65%
  spread_experts.bfloat16: {launch_us: 11.5, compute_share: 0.183, bandwidth_share: 0.785, depth_bytes: 82.1, shuffle_bytes: 0.0199}
  # 198 timings: median error 15%, p90 42%
  spread_experts.fp8_block: {launch_us: 28.1, compute_share: 0.0599, bandwidth_share: 0.676, depth_bytes: 26.6, shuffle_bytes: 0.666}
  # 33 timings: median error 6%, p90 13%
  spread_experts.mxfp4: {launch_us: 19, compute_share: 1.7, bandwidth_share: 0.669, depth_bytes: 0.497, shuffle_bytes: 16.4}
  # 132 timings: median error 7%, p90 22%
  spread_experts.nvfp4: {launch_us: 17.6, compute_share: 0.251, bandwidth_share: 0.79, depth_bytes: 0.633, shuffle_bytes: 3.89}
