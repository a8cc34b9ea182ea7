# One record for each kernel that runs quantized weights, and the kernels of each family of cards.
# `Kernel` in src/anycard/plan/card_kernels.py says what each field means.
# tests/formats/test_rehearsal.py checks these limits against the pinned vLLM's own.
# docs/reference/lowering.md says why some layouts cannot run on a card's first kernel.

# Kernels are in order of preference. The last of each list is ours, and takes any layout.
# A kernel that takes 2, 3, 5, 6 or 7 bits as they are comes before one that needs them widened.
# With `only_bits`, a family uses a kernel for those widths alone. It may also set `tiles`,
# `in_reserve` or `untimed`.
# Each list has the kernels for W8A8 INT8, then for other integers, then for FP8 and FP4.
families:
  bmg:
    linear: [XPUwNa16, XPUW8A16FP8, XPUFp8Block, XPUMxFp8, XPUMxFp4, PortableTriton]
    experts: [XPUExperts, XPUFp8BlockExperts, XPUMxFp8Experts, XPUMxFp4Experts, XPUGptOssExperts,
              &our_experts {name: PortableTritonExperts, untimed: true}]
  # RDNA3 has no FP8 instructions, and vLLM has only untuned Triton for FP8 there.
  gfx1100:
    linear: [RDNA3W4A16, RDNAHybridW4A16, PortableTriton]
    experts: [RDNA3Experts, TritonExperts, OAITritonExperts, PortableTritonExperts]
  gfx1101:
    linear: [RDNAHybridW4A16, PortableTriton]
    experts: [TritonExperts, OAITritonExperts, PortableTritonExperts]
  gfx1201:
    linear: [RDNAHybridW4A16, RowWiseTorchFP8, TritonFp8Block, PortableTriton]
    experts: [{name: TritonExperts, in_reserve: true}, TritonFp8Experts, TritonFp8BlockExperts,
              OAITritonExperts, *our_experts]
  sm_86:
    linear: [CutlassInt8, Marlin, &humming {name: Humming, only_bits: &not_marlins [2, 3, 5, 6, 7]},
             MarlinFP8, MarlinMxfp8, MarlinNvFp4, MarlinMxFp4, PortableTriton]
    experts: [MarlinExperts, &humming_experts {name: HummingExperts, only_bits: *not_marlins},
              MarlinFp8Experts, MarlinMxFp8Experts, MarlinNvFp4Experts, MarlinMxFp4Experts,
              MarlinGptOssExperts, PortableTritonExperts]
  sm_89:
    linear: [CutlassInt8, Marlin, *humming, CutlassFP8,
             MarlinFP8, MarlinMxfp8, MarlinNvFp4, MarlinMxFp4, PortableTriton]
    experts: [MarlinExperts, *humming_experts, TritonFp8Experts, TritonFp8BlockExperts,
              MarlinFp8Experts, MarlinMxFp8Experts, MarlinNvFp4Experts, MarlinMxFp4Experts,
              MarlinGptOssExperts, PortableTritonExperts]
  # On Hopper alone, vLLM ranks Machete and then Humming above Marlin.
  # From Hopper on, it prefers DeepGEMM for blocks of FP8, which quantizes the weights again.
  sm_90:
    linear: [CutlassInt8, Machete, Humming, Marlin, CutlassFP8, CutlassFp8Block,
             MarlinFP8, MarlinMxfp8, MarlinNvFp4, MarlinMxFp4, PortableTriton]
    experts: [HummingExperts, MarlinExperts, CutlassFp8Experts, TritonFp8Experts,
              TritonFp8BlockExperts, MarlinFp8Experts, MarlinMxFp8Experts, MarlinNvFp4Experts,
              MarlinMxFp4Experts, {name: OAITritonExperts, tiles: [[64, 32]]}, MarlinGptOssExperts,
              PortableTritonExperts]
  # CUTLASS has no INT8 kernel for Blackwell.
  sm_100:
    linear: [Marlin, *humming, CutlassFP8, CutlassFp8Block, FlashInferCutedslMxfp8,
             FlashInferCutlassMxfp8, FlashInferCuteDslNvFp4, FlashInferCutlassNvFp4, CutlassNvFp4,
             FlashInferMxFp4, MarlinFP8, MarlinMxfp8, MarlinNvFp4, MarlinMxFp4, PortableTriton]
    experts: [MarlinExperts, *humming_experts, CutlassFp8Experts, TritonFp8Experts,
              TrtLlmFp8BlockExperts, TritonFp8BlockExperts, TrtLlmNvFp4Experts,
              FlashInferNvFp4Experts, CutlassNvFp4Experts, CutlassMxFp4Experts, TrtLlmGptOssExperts,
              MarlinFp8Experts, MarlinMxFp8Experts, MarlinNvFp4Experts, MarlinMxFp4Experts,
              MarlinGptOssExperts, PortableTritonExperts]
  sm_120:
    linear: [Marlin, *humming, CutlassFP8, CutlassFp8Block, FlashInferCutlassMxfp8,
             FlashInferCutlassNvFp4, CutlassNvFp4, FlashInferMxFp4,
             MarlinFP8, MarlinMxfp8, MarlinNvFp4, MarlinMxFp4, PortableTriton]
    experts: [MarlinExperts, *humming_experts, TritonFp8Experts, TritonFp8BlockExperts,
              FlashInferNvFp4Experts, CutlassNvFp4Experts, CutlassMxFp4Experts,
              MarlinFp8Experts, MarlinMxFp8Experts, MarlinNvFp4Experts, MarlinMxFp4Experts,
              MarlinGptOssExperts, PortableTritonExperts]
  cpu:
    linear: [CPUPacked, CPUWNA16, TileDequant]
    experts: [ExpertLoop]

# A tile is [out features, in features].
linear:
  # vLLM's kernels, each named as its class is, without "LinearKernel".
  Machete:
    symmetric_bits: [4, 8]
    asymmetric_bits: [4, 8]
    groups: [64, 128]
    channel_wise: true
    tiles: [[128, 64]]
    pads: true
    zero_point_bits: 16
  Marlin:
    symmetric_bits: [4, 8]
    asymmetric_bits: [4]
    groups: [32, 64, 128]
    channel_wise: true
    tiles: [[64, 128], [128, 64]]
    pads: true
    implementation: marlin:Marlin
  # Marlin takes these tiles and groups too, so it can take over if Humming fails the self-test.
  Humming:
    symmetric_bits: [2, 3, 4, 5, 6, 7, 8]
    asymmetric_bits: [2, 3, 4, 5, 6, 7, 8]
    groups: [32, 64, 128]
    channel_wise: true
    tiles: [[256, 128]]
    pads: true
  RDNA3W4A16:
    symmetric_bits: [4]
    group_multiple: 32
    tiles: [[8, 32]]
    always_has_zero_points: true
  RDNAHybridW4A16:
    symmetric_bits: [4]
    asymmetric_bits: [4]
    groups: [32, 64, 128]
    tiles: [[8, 16]]
  XPUwNa16:
    symmetric_bits: [4]
    asymmetric_bits: [4]
    group_multiple: 32
    tiles: [[8, 32]]
  CPUWNA16:
    symmetric_bits: [4]
    asymmetric_bits: [4]
    group_multiple: 2
    tiles: [[32, 32]]
    fallback: &generic run on a generic kernel of vLLM's
    tuned: true  # It is slow beside CPUPacked, but planned within the same limit on bytes.
  # We never plan for these. vLLM chooses one if the planned kernel is disabled or faulty.
  Conch: {fallback: *generic}
  Exllama: {fallback: *generic}
  TritonW4A16: {fallback: *generic}

  # vLLM's kernels for W8A8 INT8, FP8 and FP4. We ask for each by its `vllm_class`.
  CutlassInt8:
    symmetric_bits: [8]
    quantizes_inputs: true
    channel_wise: true
    tiles: [[16, 16]]
    scale_bits: 32
    linear_backend: cutlass
    vllm_class: CutlassInt8ScaledMMLinearKernel
    implementation: scaled:Int8
  CutlassFP8:
    <<: &fp8_by_channel
      encodings: [fp8]
      quantizes_inputs: true
      channel_wise: true
      tiles: [[16, 16]]
      implementation: scaled:Fp8
    linear_backend: cutlass
    vllm_class: CutlassFP8ScaledMMLinearKernel
  RowWiseTorchFP8:  # It is hipBLASLt.
    <<: *fp8_by_channel
    needs_bfloat16: true
    linear_backend: torch
    vllm_class: RowWiseTorchFP8ScaledMMLinearKernel
  XPUW8A16FP8:
    <<: *fp8_by_channel
    quantizes_inputs: false
    linear_backend: xpu_woq
    vllm_class: XPUW8A16FP8LinearKernel
  CutlassFp8Block:
    <<: &fp8_by_block
      encodings: [fp8]
      quantizes_inputs: true
      square_blocks: true
      groups: [128]
      tiles: [[128, 128]]
      implementation: scaled:Fp8
    linear_backend: cutlass
    vllm_class: CutlassFp8BlockScaledMMKernel
  TritonFp8Block:
    <<: *fp8_by_block
    tiles: [[16, 128]]
    linear_backend: triton
    vllm_class: TritonFp8BlockScaledMMKernel
  XPUFp8Block:
    <<: *fp8_by_block
    linear_backend: xpu
    vllm_class: XPUFp8BlockScaledMMKernel
  MarlinFP8:
    <<: &marlin_for_floats
      tiles: [[64, 128], [128, 64]]
      pads: true
      linear_backend: marlin
    encodings: [fp8]
    groups: [128]
    channel_wise: true
    scale_bits: 16
    vllm_class: MarlinFP8ScaledMMLinearKernel
    implementation: scaled:Fp8
  FlashInferCutedslMxfp8:
    <<: &mxfp8
      encodings: [mxfp8]
      implementation: scaled:MxFp8
    quantizes_inputs: true
    tiles: [[128, 128]]
    linear_backend: flashinfer_cutedsl
    vllm_class: FlashInferCutedslMxfp8LinearKernel
  FlashInferCutlassMxfp8:
    <<: *mxfp8
    quantizes_inputs: true
    tiles: [[128, 128]]
    linear_backend: flashinfer_cutlass
    vllm_class: FlashInferCutlassMxfp8LinearKernel
  XPUMxFp8:
    <<: *mxfp8
    quantizes_inputs: true
    tiles: [[32, 32]]
    vllm_class: XPUMxFp8LinearKernel
  MarlinMxfp8:
    <<: [*marlin_for_floats, *mxfp8]
    needs_bfloat16: true
    vllm_class: MarlinMxfp8LinearKernel
  CutlassNvFp4:
    <<: &w4a4_nvfp4
      encodings: [nvfp4]
      quantizes_inputs: true
      tiles: [[128, 64]]  # Its scales are kept in tiles of 128 by 4.
      implementation: nvfp4:NvFp4
    linear_backend: cutlass
    vllm_class: CutlassNvFp4LinearKernel
  FlashInferCutlassNvFp4:
    <<: *w4a4_nvfp4
    linear_backend: flashinfer_cutlass
    vllm_class: FlashInferCutlassNvFp4LinearKernel
  FlashInferCuteDslNvFp4:
    <<: *w4a4_nvfp4
    linear_backend: flashinfer_cutedsl
    vllm_class: FlashInferCuteDslNvFp4LinearKernel
  MarlinNvFp4:
    <<: *marlin_for_floats
    encodings: [nvfp4]
    vllm_class: MarlinNvFp4LinearKernel
    implementation: nvfp4:NvFp4
  FlashInferMxFp4:
    <<: &mxfp4
      encodings: [mxfp4]
      implementation: scaled:MxFp4
    quantizes_inputs: true
    tiles: [[128, 128]]
    linear_backend: flashinfer_cutlass
    vllm_class: FlashInferMxFp4LinearKernel
  XPUMxFp4:
    <<: *mxfp4
    quantizes_inputs: true
    tiles: [[32, 32]]
    vllm_class: XPUMxFp4LinearKernel
  MarlinMxFp4:
    <<: [*marlin_for_floats, *mxfp4]
    needs_bfloat16: true
    vllm_class: MarlinMxFp4LinearKernel

  # Our kernels.
  CPUPacked:
    ours: true
    encodings: &every_encoding [int, fp8, mxfp8, nvfp4, mxfp4, q4_1, q5_0, q5_1, q2_k, q3_k, q4_k,
                                q5_k, q6_k, iq4_nl, iq4_xs, iq1, iq2, iq3_xxs, iq3_s]
    symmetric_bits: [4, 8]
    asymmetric_bits: [4, 8]
    group_multiple: 32
    tiles: [[32, 32]]
    zero_point_bits: 8
    batches_experts: true
    implementation: cpu_packed:CPUPacked
  PortableTriton:
    <<: &any_layout
      ours: true
      encodings: *every_encoding
      symmetric_bits: [4, 8]
      asymmetric_bits: [4, 8]
      group_multiple: 1
      tiles: [[1, 8]]
      zero_point_bits: 8
    fallback: &portable run on our portable Triton kernel
    batch_invariant: true
    implementation: portable_triton:PortableTriton
  TileDequant:
    <<: *any_layout
    fallback: dequantize a tile at a time
    last_resort: true
    implementation: tile_dequant:TileDequant
  # For a 16-bit matrix that shares a layer with quantized ones.
  matmul:
    ours: true
    batch_invariant: true
    implementation: matmul:Matmul

# A tile is [intermediate size, hidden size].
experts:
  # vLLM's fused kernels.
  MarlinExperts:
    symmetric_bits: [4, 8]
    asymmetric_bits: [4]
    groups: [32, 64, 128]
    tiles: [[64, 128]]
    moe_backend: marlin
    maps_experts: true
    implementation: marlin:MarlinExperts
  HummingExperts:
    symmetric_bits: [2, 3, 4, 5, 6, 7, 8]
    asymmetric_bits: [2, 3, 5, 6, 7]  # vLLM does not offer it 8 bits, nor 4 in most groups.
    groups: [32, 64, 128]
    tiles: [[128, 128]]
    maps_experts: true
    moe_backend: humming
  RDNA3Experts:
    symmetric_bits: [4]
    asymmetric_bits: [4]  # We hand it the zero points ourselves.
    groups: [32, 64, 128]
    tiles: [[32, 32]]
    always_has_zero_points: true
    maps_experts: true
    implementation: rdna3:RDNA3Experts
  XPUExperts:
    symmetric_bits: [4]  # The kernel has no argument for zero points.
    groups: [32, 64, 128]
    tiles: [[32, 32]]
    maps_experts: true
  TritonExperts:
    symmetric_bits: [4, 8]
    asymmetric_bits: [4]
    groups: [32, 64, 128]
    tiles: [[32, 32]]
    fallback: *generic
    maps_experts: true
    moe_backend: triton

  # vLLM's fused kernels for FP8 and FP4. Here `vllm_class` is how the name of its class begins.
  TritonFp8Experts:
    <<: &fp8_experts
      encodings: [fp8]
      quantizes_inputs: true
      implementation: fp8:Fp8Experts
    channel_wise: true
    tiles: [[16, 16]]
    maps_experts: true
    moe_backend: triton
    vllm_class: TritonExperts
  TritonFp8BlockExperts:
    <<: *fp8_experts
    square_blocks: true
    groups: [32, 64, 128]
    tiles: [[32, 32]]
    maps_experts: true
    moe_backend: triton
    vllm_class: TritonExperts
  CutlassFp8Experts:
    <<: *fp8_experts
    channel_wise: true
    gated_only: true
    tiles: [[16, 16]]
    moe_backend: cutlass
    vllm_class: TritonOrCutlassExperts
  XPUFp8BlockExperts:
    <<: *fp8_experts
    square_blocks: true
    groups: [128]
    tiles: [[128, 128]]
    maps_experts: true
    vllm_class: XPUExpertsBlockFp8
  TrtLlmFp8BlockExperts:
    <<: *fp8_experts
    square_blocks: true
    groups: [128]
    tiles: [[128, 128]]
    gated_only: true
    needs_bfloat16: true
    moe_backend: flashinfer_trtllm
    vllm_class: TrtLlmFp8Experts
  MarlinFp8Experts:
    <<: &marlin_experts
      tiles: [[64, 128]]
      maps_experts: true
      moe_backend: marlin
      vllm_class: MarlinExperts
    encodings: [fp8]
    groups: [128]
    channel_wise: true
    scale_bits: 16
    implementation: fp8:Fp8Experts
  MarlinMxFp8Experts:
    <<: *marlin_experts
    encodings: [mxfp8]
    needs_bfloat16: true
    implementation: fp8:MxFp8Experts
  XPUMxFp8Experts:
    encodings: [mxfp8]
    quantizes_inputs: true
    tiles: [[32, 32]]
    maps_experts: true
    vllm_class: XPUExpertsMxFp8
    implementation: fp8:MxFp8Experts
  FlashInferNvFp4Experts:
    <<: &w4a4_nvfp4_experts
      encodings: [nvfp4]
      quantizes_inputs: true
      tiles: [[64, 128]]
      gate_up_tile: 128
      implementation: nvfp4:NvFp4Experts
    moe_backend: flashinfer_cutlass
    vllm_class: FlashInferExperts
  CutlassNvFp4Experts:
    <<: *w4a4_nvfp4_experts
    moe_backend: cutlass
    vllm_class: CutlassExpertsFp4
  TrtLlmNvFp4Experts:
    <<: *w4a4_nvfp4_experts
    tiles: [[64, 256]]
    needs_bfloat16: true
    moe_backend: flashinfer_trtllm
    vllm_class: TrtLlmNvFp4Experts
  MarlinNvFp4Experts:
    <<: *marlin_experts
    encodings: [nvfp4]
    implementation: nvfp4:NvFp4Experts
  CutlassMxFp4Experts:
    <<: &mxfp4_experts
      encodings: [mxfp4]
      implementation: mxfp4:MxFp4Experts
    quantizes_inputs: true
    tiles: [[128, 128]]
    moe_backend: cutlass
    vllm_class: CutlassExpertsMxfp4
  MarlinMxFp4Experts:
    <<: [*marlin_experts, *mxfp4_experts]
    gated_only: true
    needs_bfloat16: true
  XPUMxFp4Experts:
    <<: *mxfp4_experts
    tiles: [[32, 32]]
    maps_experts: true
    moe_backend: xpu
    vllm_class: XPUExpertsMxFp4
  # Unless noted, the tiles for gpt-oss are those to which stock vLLM pads it.
  MarlinGptOssExperts:
    <<: &gpt_oss
      encodings: [mxfp4]
      biased_experts: true
      pads: true
      needs_bfloat16: true
      implementation: mxfp4:GptOssExperts
    tiles: [[128, 256]]
    maps_experts: true
    moe_backend: marlin
    vllm_class: MarlinExperts
  OAITritonExperts:
    <<: *gpt_oss
    # Stock pads to 256 on ROCm, which adds 14%. For the same GEMM, unfused, it pads to 128.
    tiles: [[128, 128]]
    moe_backend: triton
    vllm_class: OAITriton
    bias_bits: 32
  TrtLlmGptOssExperts:
    <<: *gpt_oss
    tiles: [[128, 256]]
    moe_backend: flashinfer_trtllm
    vllm_class: TrtLlmMxfp4Experts
    bias_bits: 32
  XPUGptOssExperts:
    <<: *gpt_oss
    tiles: [[64, 32]]
    maps_experts: true
    moe_backend: xpu
    vllm_class: XPUExpertsMxFp4

  # Our kernels.
  PortableTritonExperts:
    <<: *any_layout
    fallback: *portable
    batch_invariant: true
    maps_experts: true
    implementation: portable_triton:PortableExperts
  ExpertLoop:
    ours: true
    fallback: run one expert at a time
    uses_linear_kernels: true
    last_resort: true
    maps_experts: true
    implementation: loop:LoopedExperts
  # For a GPU's experts that are in the host's RAM. No family lists it: `--host-experts` asks for it.
  HostExperts:
    ours: true
    uses_linear_kernels: true
    batch_invariant: true
    streams_to: PortableTritonExperts
    implementation: host.pool:HostExperts
