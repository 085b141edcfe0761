defaults:
  - guidance
  - _self_

name: guidance_paper
version: "0.1.8"
