// The two ways in which a scan is printed: by itself, and as a composite with a region.
module {
  func.func @main(%x: tensor<2x3xf32>, %start: tensor<2xf32>) -> (tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>) {
    %sums:2 = chlo.scan(%x) inits (%start) dimension=1  attributes {is_associative = true, is_reverse = true} {
    ^bb0(%input: tensor<2xf32>, %carry: tensor<2xf32>):
      %sum = stablehlo.add %input, %carry : tensor<2xf32>
      stablehlo.return %sum, %sum : tensor<2xf32>, tensor<2xf32>
    } : (tensor<2x3xf32>, tensor<2xf32>) -> (tensor<2x3xf32>, tensor<2xf32>)
    %most:2 = stablehlo.composite "chlo.scan" %x, %start ({
    ^bb0(%input: tensor<2xf32>, %carry: tensor<2xf32>):
      %larger = stablehlo.maximum %carry, %input : tensor<2xf32>
      stablehlo.return %larger, %larger : tensor<2xf32>, tensor<2xf32>
    }) {composite_attributes = {dimension = 1 : i64, is_reverse = false}, decomposition = @unused} : (tensor<2x3xf32>, tensor<2xf32>) -> (tensor<2x3xf32>, tensor<2xf32>)
    return %sums#0, %sums#1, %most#0 : tensor<2x3xf32>, tensor<2xf32>, tensor<2x3xf32>
  }
  func.func private @unused(%x: tensor<2x3xf32>, %start: tensor<2xf32>) -> (tensor<2x3xf32>, tensor<2xf32>) {
    return %x, %start : tensor<2x3xf32>, tensor<2xf32>
  }
}
