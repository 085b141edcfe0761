"""An independent reproduction of the SGLang paper."""
