// The shapes of products, norms, attention, losses, linear algebra and signal processing.

#include <map>

#include "frameworks/paddle/shapes/shapes.hpp"
#include "support/text.hpp"

namespace graphopt::paddle {
namespace {

const Size& from_end(const Sizes& dims, std::size_t place) { return dims.at(dims.size() - place); }

Sizes batch_of_matrices(const Sizes& dims) { return part_of(dims, 0, dims.size() - 2); }

// Products

// A vector is a row on the left and a column on the right, and that axis is dropped.
void product_shape(S c, bool transposes_left, bool transposes_right) {
  const Sizes& x = c.shape(0);
  const Sizes& y = c.shape(1);
  Sizes dims =
      broadcast(x.size() < 2 ? Sizes() : batch_of_matrices(x), y.size() < 2 ? Sizes() : batch_of_matrices(y));
  if (x.size() > 1) dims.push_back(from_end(x, transposes_left ? 1 : 2));
  if (y.size() > 1) dims.push_back(from_end(y, transposes_right ? 2 : 1));
  c.set(dims);
}

void matmul(S c) {
  product_shape(c, c.flag("transpose_x") || c.flag("trans_x"),
                c.flag("transpose_y") || c.flag("trans_y") || c.flag("transpose_weight"));
}

void flattened_product(S c) {
  const Sizes& y = c.shape(1);
  const auto left =
      static_cast<std::size_t>(c.integer(c.op.name.ends_with("fc") ? "in_num_col_dims" : "x_num_col_dims"));
  c.set(
      joined(part_of(c.shape(0), 0, left), part_of(y, y.size() + left - c.results[0].dims.size(), y.size())));
}

void multi_dot(S c) {
  const std::vector<Inferred>& factors = c.in(0).members;
  const Sizes& last = factors.at(factors.size() - 1).dims;
  c.set(joined(without_axis(factors[0].dims, -1), without_axis(last, 0)));
}

// The kernel keeps each of two operands as a batch of matrices, for the gradient.
void einsum(S c) {
  const auto equation = c.op.get<std::string>("equation", "");
  const std::size_t arrow = equation.find("->");
  const std::vector<Inferred>& operands = c.in(0).members;
  std::map<char, Sizes> found;
  std::size_t next = 0;
  const auto letters_of = [](std::string_view text) {
    std::string letters(text);
    if (const std::size_t dots = letters.find("..."); dots != std::string::npos) letters.erase(dots, 2);
    return letters;
  };
  for (const std::string_view term : split(std::string_view(equation).substr(0, arrow), ',')) {
    const std::string letters = letters_of(term);
    const Sizes& dims = operands.at(next++).dims;
    std::size_t axis = 0;
    for (const char letter : letters) {
      const std::size_t end = axis + (letter == '.' ? dims.size() + 1 - letters.size() : 1);
      found[letter] = broadcast(found[letter], part_of(dims, axis, end));
      axis = end;
    }
  }
  Sizes dims;
  for (const char letter : letters_of(std::string_view(equation).substr(arrow + 2)))
    dims = joined(dims, found[letter]);
  c.set(dims);
  for (std::size_t i = 0; i < operands.size(); ++i) {
    c.set_member(1, i, operands[i].dims);
    c.set_member(2, i, operands[i].dims);
  }
}

void einsum_gradient(S c) {
  for (std::size_t i = 0; i < c.in(0).members.size(); ++i) c.set_member(0, i, c.in(0).members[i].dims);
}

// Norms

/// The other results hold `count` statistics each, or have that shape.
void norm_shapes(S c, const Sizes& statistics) {
  c.set(c.shape(0));
  for (Slot slot = 1; slot < c.results.size(); ++slot) {
    c.set(slot, statistics);
    c.set(slot, {product(statistics)});
  }
}

// Only cuDNN's fused kernels fill the reserve space.
void batch_norm(S c) {
  c.set(c.record.signature->result("reserve_space"), {0});
  norm_shapes(c, c.shape("mean"));
}

void layer_norm(S c) {
  const Sizes& dims = c.shape(0);
  const Integers first = c.integers("begin_norm_axis");
  const std::size_t normalized = std::max<std::size_t>(c.setting("normalized_shape").size(), 1);
  if (const Slot residual = c.record.signature->result("residual_out"); residual != kNone)
    c.set(residual, dims);
  norm_shapes(c, part_of(dims, 0, first.empty() ? dims.size() - normalized : axis_at(first[0], dims.size())));
}

void bias_dropout_norm(S c) {
  c.set(1, c.shape(0));
  c.set(2, c.shape(0));
  layer_norm(c);
}

void feed_forward(S c) {
  const Sizes& dims = c.shape(0);
  const Sizes wide = with_axis(dims, -1, from_end(c.shape("linear1_weight"), 1));
  for (Slot slot = 0; slot < c.results.size(); ++slot) {
    const std::string_view name = c.record.signature->results[slot];
    const bool is_statistic = name.ends_with("mean") || name.ends_with("variance");
    const bool is_wide = name.starts_with("dropout1") || name == "linear1_out";
    c.set(slot, is_statistic ? Sizes{product(without_axis(dims, -1))} : (is_wide ? wide : dims));
  }
}

// Recurrent layers and attention

void recurrent(S c) {
  c.set(with_axis(c.shape(0), -1, c.size("hidden_size") * (c.flag("is_bidirec") ? 2 : 1)));
  for (Slot slot = 1; slot < c.results.size(); ++slot) {
    const bool is_state =
        c.record.signature->results[slot].starts_with("last") || !c.results[slot].members.empty();
    c.set(slot, is_state ? (c.in(1).members.empty() ? c.shape(1) : c.in(1).members[0].dims) : Sizes{0});
  }
}

/// The kernels round each length up to a whole block.
void attention_shapes(S c, const Sizes& queries, const Size& keys, const Size& width, double block) {
  const auto rounded = [&](const Size& length) { return ceil_divide(length, block) * block; };
  c.set(with_axis(queries, -1, width));
  const bool is_padded = queries.size() == 4;
  const Sizes rows =
      is_padded ? Sizes{queries[0], queries[2], rounded(queries[1])}
                : Sizes{c.shape("cu_seqlens_q").at(0) - 1, queries.at(1), rounded(c.size("max_seqlen_q"))};
  for (Slot slot = 1; slot < c.results.size(); ++slot) {
    c.set(slot, rows);
    c.set(slot, joined(rows, {rounded(is_padded ? keys : c.size("max_seqlen_k"))}));
    c.set(slot, {from_end(queries, 2), queries[0]});
    c.set(slot, {2});  // a seed and an offset
  }
}

void attention(S c) { attention_shapes(c, c.shape(0), c.shape(1).at(1), from_end(c.shape(2), 1), 128); }

/// The groups of queries come first on their axis, and the keys and the values are its last two.
void packed_attention(S c) {
  const Sizes& dims = c.shape(0);
  const Sizes queries = with_axis(without_axis(dims, -3), -2, (from_end(dims, 3) - 2) * from_end(dims, 2));
  attention_shapes(c, queries, dims.at(1), from_end(dims, 1), 128);
}

void rotary_embedding(S c) {
  const Slot first = c.op.facts.kind == OpKind::Gradient ? c.slot("out_q_grad") : 0;
  for (Slot slot = 0; slot < c.results.size(); ++slot) {
    if (c.has(first + slot)) c.set(slot, c.shape(first + slot));
  }
}

void swiglu(S c) {
  c.set(c.has(1) ? c.shape(0) : with_axis(c.shape(0), -1, floor_divide(from_end(c.shape(0), 1), 2)));
}

// Losses

void cross_entropy(S c) {
  c.set(c.shape(0));
  c.set(1, with_axis(c.shape(0), c.integer("axis"), 1));
}

void sequence_loss(S c) {
  c.set(1, c.shape(0));
  c.set({c.shape(2).at(0), 1});
  c.set({c.shape(2).at(0)});
}

// Linear algebra

void solve(S c) {
  const bool is_right_first = c.op.name.ends_with("cholesky_solve");
  const Sizes& matrix = c.shape(is_right_first ? 1 : 0);
  const Sizes& right = c.shape(is_right_first ? 0 : 1);
  c.set(right.size() < 2 ? without_axis(matrix, -1)
                         : joined(broadcast(batch_of_matrices(matrix), batch_of_matrices(right)),
                                  {from_end(right, 2), from_end(right, 1)}));
}

/// Each result's last axes are spelt in `m` and `n` for the matrix's sides, and `k` for the shorter.
void factors(S c, const std::vector<std::string_view>& shapes) {
  const Size& rows = from_end(c.shape(0), 2);
  const Size& columns = from_end(c.shape(0), 1);
  for (Slot slot = 0; slot < shapes.size(); ++slot) {
    Sizes dims = batch_of_matrices(c.shape(0));
    for (const char letter : shapes[slot])
      dims.push_back(letter == 'm' ? rows : (letter == 'n' ? columns : minimum(rows, columns)));
    c.set(slot, dims);
  }
}

void svd(S c) { c.flag("full_matrices") ? factors(c, {"mm", "k", "nn"}) : factors(c, {"mk", "k", "kn"}); }

void qr(S c) {
  const auto mode = c.op.get<std::string>("mode", "");
  if (mode == "r") c.set({0});
  mode == "complete" ? factors(c, {"mm", "mn"}) : factors(c, {"mk", "kn"});
}

// Signals

void real_transform(S c) {
  const Sizes& dims = c.shape(0);
  const Integers axes = c.integers("axes");
  const std::int64_t axis = axes.at(axes.size() - 1);
  const Size& length = dims[axis_at(axis, dims.size())];
  if (c.op.name.ends_with("r2c"))
    return c.set(c.flag("onesided") ? with_axis(dims, axis, floor_divide(length, 2) + 1) : dims);
  if (c.op.facts.kind == OpKind::Gradient) return c.set(with_axis(dims, axis, floor_divide(length, 2) + 1));
  c.set(
      with_axis(dims, axis, c.size("last_dim_size").high() > 0 ? c.size("last_dim_size") : (length - 1) * 2));
}

Size frame_count(S c, const Size& length, const Size& frame) {
  return floor_divide(length - frame, c.size("hop_length")) + 1;
}

void frame(S c) {
  const Sizes& dims = c.shape(0);
  const Size length = c.size("frame_length");
  c.set(c.integer("axis") == 0
            ? joined({frame_count(c, dims.at(0), length), length}, without_axis(dims, 0))
            : joined(without_axis(dims, -1), {length, frame_count(c, from_end(dims, 1), length)}));
}

void overlap_add(S c) {
  const Sizes& dims = c.shape(0);
  const std::int64_t axis = c.integer("axis") == 0 ? 0 : -1;
  const Sizes rest = without_axis(dims, axis);
  const Size length =
      (dims[axis_at(axis, dims.size())] - 1) * c.size("hop_length") + rest[axis_at(axis, rest.size())];
  c.set(with_axis(rest, axis, length));
}

void short_time_transform(S c) {
  const Size window = c.size("n_fft");
  c.set({c.shape(0).at(0), c.flag("onesided") ? floor_divide(window, 2) + 1 : window,
         frame_count(c, c.shape(0).at(1), window)});
}

void rank_attention(S c) {
  const Size& rows = c.shape("x").at(0);
  c.set(0, {rows, c.shape("x").at(1) * c.size("max_rank")});
  c.set(1, {rows, c.shape("rank_param").at(1)});
  c.set(2, {rows, 1});
}

// A channel for each displacement, at each place that is far enough from the border.
void correlation(S c) {
  const Sizes& dims = c.shape(0);
  const Size side = floor_divide(c.size("max_displacement"), c.size("stride2")) * 2 + 1;
  const Size border = floor_divide(c.size("kernel_size") - 1, 2) + c.size("max_displacement");
  const auto places = [&](const Size& length) {
    return ceil_divide(length + (c.size("pad_size") - border) * 2, c.size("stride1"));
  };
  c.set({dims.at(0), side * side, places(dims.at(2)), places(dims.at(3))});
}

void add_products(OpTable& ops) {
  add_shapes(ops, "matmul legacy_matmul bmm mv linear_v2", matmul);
  add_shapes(ops, "fused_gemm_epilogue", [](S c) {
    matmul(c);
    c.set(1, c.results[0].dims);
  });
  add_shapes(ops, "fc matmul_with_flatten", flattened_product);
  add_shapes(ops, "addmm baddbmm", spelt("x=*m_ y=*_n -> out=*mn"));
  add_shapes(ops, "dot", spelt("x=*_ -> out"));
  add_shapes(ops, "multi_dot", multi_dot);
  add_shapes(ops, "batch_fc", spelt("input=sn_ w=__k -> out=snk"));
  add_shapes(ops, "bilinear", spelt("x=n_ weight=k__ -> out=nk"));
  add_shapes(ops, "bilinear_grad", spelt("weight=k__ -> bias_grad=1k"));
  add_shapes(ops, "weight_only_linear", spelt("x=*_ -> out=*_"));
  add_shapes(ops, "einsum", einsum);
  add_shapes(ops, "einsum_grad", einsum_gradient);
  add_shapes(ops, "embedding embedding_with_scaled_gradient sparse_weight_embedding c_embedding",
             spelt("x weight=_k -> out=*k"));
  add_shapes(ops, "lookup_table", spelt("ids=*_ w=_k -> out=*k"));
  add_shapes(ops, "moe_combine moe_combine_auto moe_combine_no_weight",
             spelt("x=_h scatter_index=n_ -> y=nh"));
}

void add_losses(OpTable& ops) {
  add_shapes(ops, "cross_entropy_with_softmax", cross_entropy);
  add_shapes(ops, "c_softmax_with_cross_entropy margin_cross_entropy",
             spelt("logits=*c -> softmax=*c loss=*1"));
  add_shapes(ops,
             "cross_entropy_with_softmax_grad c_softmax_with_cross_entropy_grad "
             "c_softmax_with_multi_label_cross_entropy_grad",
             [](S c) { c.set(c.shape("softmax")); });
  add_shapes(ops, "bce_loss sigmoid_cross_entropy_with_logits hinge_loss log_loss kldiv_loss identity_loss",
             [](S c) { c.set(c.shape(0)); });
  add_shapes(ops, "huber_loss", spelt("input -> out residual"));
  add_shapes(ops, "huber_loss_grad", spelt("residual -> input_grad label_grad"));
  add_shapes(ops, "c_softmax_with_multi_label_cross_entropy",
             spelt("logits=*c label=*k -> softmax=*c loss=*k"));
  add_shapes(ops, "hsigmoid_loss", spelt("x=n_ -> out=n1"));
  add_shapes(ops, "nll_loss", spelt("label -> out"));
  add_shapes(ops, "warpctc warprnnt", sequence_loss);
}

void add_linear_algebra(OpTable& ops) {
  add_shapes(ops, "solve triangular_solve cholesky_solve", solve);
  add_shapes(ops, "det", spelt("x=*__ -> out"));
  add_shapes(ops, "slogdet", [](S c) { c.set(joined({2}, batch_of_matrices(c.shape(0)))); });
  add_shapes(ops, "slogdet_v2", spelt("x=*__ -> sign logdet"));
  add_shapes(ops, "eig eigh eigvalsh", [](S c) { factors(c, {"n", "nn"}); });
  add_shapes(ops, "eig_grad", spelt("out_v -> x_grad"));
  add_shapes(ops, "eigvalsh_grad", spelt("eigenvectors -> x_grad"));
  add_shapes(ops, "lu", [](S c) { factors(c, {"mn", "k", ""}); });
  add_shapes(ops, "lu_unpack", [](S c) { factors(c, {"mm", "mk", "kn"}); });
  add_shapes(ops, "svdvals", [](S c) { factors(c, {"k"}); });
  add_shapes(ops, "svd", svd);
  add_shapes(ops, "qr", qr);
}

}  // namespace

void add_layer_shapes(OpTable& ops) {
  add_products(ops);
  add_losses(ops);
  add_linear_algebra(ops);

  add_shapes(ops, "batch_norm sync_batch_norm_ fused_batch_norm_act fused_bn_add_activation", batch_norm);
  add_shapes(ops, "fused_bn_add_activation_grad", spelt("x -> z_grad"));
  add_shapes(ops, "layer_norm rms_norm fast_ln fast_rms_norm fused_rms_norm_ext fused_rms_norm_quant",
             layer_norm);
  add_shapes(ops, "fast_ln_grad", spelt("scale -> bias_grad"));
  add_shapes(ops, "group_norm", [](S c) { norm_shapes(c, {c.shape(0).at(0), c.size("groups")}); });
  add_shapes(ops, "instance_norm", [](S c) { norm_shapes(c, part_of(c.shape(0), 0, 2)); });
  add_shapes(ops, "norm", [](S c) { norm_shapes(c, with_axis(c.shape(0), c.integer("axis"), 1)); });
  add_shapes(ops, "fused_bias_dropout_residual_layer_norm", bias_dropout_norm);
  add_shapes(ops, "fused_feedforward", feed_forward);
  add_shapes(ops, "fused_dropout_add", spelt("x -> out"));
  add_shapes(ops, "fused_dropout_add_grad", spelt("out_grad -> x_grad y_grad"));
  add_shapes(ops, "fused_elemwise_activation fused_elemwise_add_activation",
             spelt("x y -> out intermediate_out"));
  add_shapes(ops, "fake_quantize_dequantize_abs_max fake_quantize_dequantize_moving_average_abs_max",
             spelt("x -> out"));
  add_shapes(ops, "fake_channel_wise_quantize_dequantize_abs_max",
             [](S c) { norm_shapes(c, {c.shape(0)[axis_at(c.integer("quant_axis"), c.shape(0).size())]}); });
  add_shapes(ops, "swiglu", swiglu);
  add_shapes(ops, "cvm", [](S c) {
    c.set({c.shape(0).at(0), c.shape(0).at(1) - (c.flag("use_cvm") ? 0 : 2)});
  });
  add_shapes(ops, "rank_attention", rank_attention);
  add_shapes(ops, "correlation", correlation);

  add_shapes(ops, "rnn cudnn_lstm", recurrent);
  add_shapes(ops, "gru_unit", spelt("input=ng hidden_prev=nh -> gate=ng reset_hidden_prev=nh hidden=nh"));
  add_shapes(ops,
             "flash_attn flash_attn_unpadded flashmask_attention flashmask_attention_v2 flash_attn_v3 "
             "flash_attn_v3_varlen memory_efficient_attention",
             attention);
  add_shapes(ops, "flash_attn_qkvpacked flash_attn_varlen_qkvpacked", packed_attention);
  add_shapes(ops, "fused_rotary_position_embedding fused_rotary_position_embedding_grad", rotary_embedding);
  add_shapes(ops, "sparse_attention", spelt("q columns=bhn -> out sparse_dot_sdd=bhn softmax=bhn"));

  add_shapes(ops, "fft_r2c fft_c2r fft_c2r_grad", real_transform);
  add_shapes(ops, "frame", frame);
  add_shapes(ops, "overlap_add", overlap_add);
  add_shapes(ops, "stft", short_time_transform);
}

}  // namespace graphopt::paddle
