# The figures of the manual that results/ does not give, by page, and by what each is:
#   quoted: from the paper, unless a comment says otherwise.
#   constant: a setting, limit, target or definition.
#   tested: a test holds it.
#   wait: roughly how long a command keeps you waiting.
README.md:
  quoted: [up to 6.4 times]
baselines.md:
  constant: [95% interval, Under 90% agree, more than 2% off, Over 75% of the answers]
  wait: [takes 10 to 15 minutes]
capacity.md:
  constant:
    [found to within 5%, 20 times the programs, grew by 0.05 s, Over 2% of replies, within 10%, steps of 3%]
engine.md:
  constant: [0.25 s plus 1 ms, 1 s for a tool and 5 s]
experiments.md:
  constant: [95% interval, over 2% apart, 80%, 1×, 1.1×, 1.1x, 1.5× apart, 50% of a gain of 2×]
explain.md:
  constant:
    [5 minutes, 30 minutes, 1.25 times, 2 times, over 10 points, cost 15%, both 1%, under 2%, gap of 20 points]
  tested: [within 0.05 points]
findings.md:
  quoted: [up to 6.4 times, costs 6.7× in the paper, no cache at all only 2.4×]
  constant: [95% interval, worth 1.1×, from 80%, about 80%]
gate.md:
  constant: ["| 0.005 |", "| 0.002 |", "| 0.1 |", "| 0.2 |"]
gpu.md:
  constant: [Under 2 ms, bandwidth | 70%, rate | 60%, tokens | 1.6×, 90% of what]
harness.md:
  constant: [95% interval, over 70% busy, 0.1 s late]
  tested: [within 5% of AIPerf's]
models.md:
  constant: [85 times the KV, by over 0.1% of their spread, under 3% of a product's input]
paper.py:
  quoted: [the paper has 6.4x]
  constant: [within 3 points]
parallel.md:
  constant:
    - 28 times as fast
    - 10 minutes of 7 coding agents, 6 times over
    - 1.7 agents a second
    - 5 times over
    - 14 conversations a second
    - chosen at roughly 80%
    - plays 80 seconds
performance.md:
  constant: [A ratio of 2×, 95% interval]
  tested: [accept 85%]
policies.md:
  constant: [takes 1 s and a user 5 s, 400 seconds]
results.md:
  constant: [over 2 points]
server.md:
  constant: [16 times `max_body_bytes`, "| 20 s", get 5 s]
simulator.md:
  quoted: [differ by 15% for a token and 31%] # From the public timings of real servers.
  constant: [30 ms after any request, kept 1% of them free]
  tested: [within 5% of all the pools]
  wait: [3 to 6 minutes]
traffic.md:
  tested: # By test_docs.py, which runs these commands.
    - 6.0% by those rules, 6.0% attainable
    - 5.07 USD today, 5.36 USD with no cache, 0.732 USD after
    - 28.0% if you move it to the end of the prompt. That saves 1.06 USD
    - 95.9% if you also always write them in the same order. That saves 3.27 USD
    - 0.0% by those rules, 96.3% attainable
    - 96.3% if you put the breakpoints on just these blocks. That saves 5.37 USD
workloads.md:
  constant: [silent for 60 s]
  tested: # By workloads/test_paper_scale.py.
    [91.4% | 82.8%, 91.4% | 87.1%, 93.6% | 92.8%, 94.5% | 91.8%, 98.8% | 99.2%]
