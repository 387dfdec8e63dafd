from sageattention.core import sageattn, sageattn_qk_int8_pv_fp16_triton, sageattn_varlen  # noqa: F401
