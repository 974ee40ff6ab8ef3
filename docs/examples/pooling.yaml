# Turns MiniLM's token vectors into one unit vector for each sentence.
- op: apply_fragment
  fragment: |
    <ir_version: 10, opset_import: ["" : 18]>
    pooling () => (float[batch_size, 384] sentence_embedding)
    <int64[1] tokens = {1}, int64[1] features = {2}, float tiny = {1e-9}>
    {
      mask = Cast <to = 1> (attention_mask)
      weights = Unsqueeze (mask, features)
      masked = Mul (last_hidden_state, weights)
      total = ReduceSum <keepdims = 0> (masked, tokens)
      count = ReduceSum <keepdims = 0> (weights, tokens)
      safe_count = Max (count, tiny)
      mean = Div (total, safe_count)
      sentence_embedding = LpNormalization <axis = 1, p = 2> (mean)
    }
