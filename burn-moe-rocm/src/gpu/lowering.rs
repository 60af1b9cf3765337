//! Adding AMD instructions to CubeCL's LLVM compiler, as ops of its IR that lower to LLVM's intrinsics.

/// Defines the module `$module`, whose `register` emits an op of three operands with the type of the last.
/// `$lower` inserts LLVM's ops and gives the result. The op is not marked pure, since some involve a whole plane
/// and must not be moved into or out of a branch.
macro_rules! amd_op {
    ($module:ident, $name:literal, |$ctx:ident, $rewriter:ident, $operands:pat_param, $result_type:ident| $lower:expr) => {
        #[cfg(feature = "rocm")]
        #[allow(dead_code, reason = "`cube_op` also defines accessors that nothing needs")]
        mod $module {
            use cubecl_llvm::shared::to_llvm::prelude::*;

            #[cube_op(name = $name)]
            #[result_ty(same_as = c)]
            pub struct Instruction {
                pub a: Value,
                pub b: Value,
                pub c: Value,
            }

            pub fn register(scope: &cubecl::prelude::Scope, [a, b, c]: [Value; 3]) -> Value {
                let op = Instruction::new(scope.ctx_mut(), a, b, c);
                scope.register_with_result(&op)
            }

            #[op_interface_impl]
            impl ToLLVMDialect for Instruction {
                fn rewrite(
                    &self,
                    $ctx: &mut Context,
                    $rewriter: &mut DialectConversionRewriter,
                    _: &OperandsInfo,
                ) -> Result<()> {
                    let $operands = [self.a($ctx), self.b($ctx), self.c($ctx)];
                    let $result_type = cube_type_to_llvm($ctx, self.get_result($ctx).get_type($ctx));
                    let result = $lower;
                    $rewriter.replace_operation_with_values($ctx, self.get_operation(), vec![result]);
                    Ok(())
                }
            }
        }

        #[cfg(not(feature = "rocm"))]
        mod $module {
            pub fn register<V>(_: &cubecl::prelude::Scope, _: [V; 3]) -> V {
                unreachable!("AMD's instructions are chosen only with the `rocm` feature")
            }
        }
    };
}

/// An [`amd_op`] that calls one of LLVM's intrinsics. `$lower` gives its name and arguments.
macro_rules! amd_instruction {
    ($module:ident, $name:literal, |$ctx:ident, $rewriter:ident, $operands:pat_param| $lower:expr) => {
        crate::gpu::lowering::amd_op!($module, $name, |$ctx, $rewriter, $operands, result_type| {
            let (name, arguments) = $lower;
            let call = call_op($ctx, name, result_type, arguments);
            insert($ctx, $rewriter, &call)
        });
    };
}

pub(super) use {amd_instruction, amd_op};
