//! Declares a struct once, for both Rust and CUDA, and writes its values as C lays them out.

use std::marker::PhantomData;

use crate::driver::Address;

/// A value that a kernel can be given.
pub(crate) trait Field: Copy {
    const SIZE: usize;
    const ALIGN: usize = Self::SIZE;

    /// Fills the start of `out`.
    fn write(&self, out: &mut [u8]);
}

macro_rules! scalars {
    ($($scalar:ty as $stored:ty: $convert:expr;)+) => {$(
        impl Field for $scalar {
            const SIZE: usize = size_of::<$stored>();

            #[inline]
            fn write(&self, out: &mut [u8]) {
                let convert: fn($scalar) -> $stored = $convert;
                out[..Self::SIZE].copy_from_slice(&convert(*self).to_ne_bytes());
            }
        }
    )+};
}

scalars! {
    usize as i32: |count| i32::try_from(count).expect("sizes and counts are far below 2^31");
    bool as i32: i32::from;
    Address as u64: |address| address.0;
    u32 as u32: |value| value;
    u64 as u64: |value| value;
    f32 as f32: |value| value;
    f64 as f64: |value| value;
}

/// A kernel that takes `A`, by its index among all.
#[derive(Clone, Copy)]
pub(crate) struct Kernel<A>(pub usize, pub PhantomData<A>);

/// The Rust type of a field.
macro_rules! rust_type {
    (i32) => {
        usize
    };
    (flag) => {
        bool
    };
    (In) => {
        $crate::driver::Address
    };
    (Out) => {
        $crate::driver::Address
    };
    ($same:ident) => {
        $same
    };
}

/// Declares structs, each with the kernels that take it. It also defines their `NAMES`, and `declarations` for CUDA.
macro_rules! declare {
    ($($(#[$doc:meta])* struct $name:ident $(for $($kernel:ident),+)? {
        $($(#[$field_doc:meta])* $field:ident: $kind:ident $(<$item:ident>)?,)+
    })+) => {
        $(
            $(#[$doc])*
            #[derive(Clone, Copy, Default)]
            pub(crate) struct $name {
                $($(#[$field_doc])* pub $field: rust_type!($kind),)+
            }

            impl Field for $name {
                const ALIGN: usize = if $(<rust_type!($kind)>::ALIGN == 8)||+ { 8 } else { 4 };
                const SIZE: usize = {
                    let mut end: usize = 0;
                    $(end = end.next_multiple_of(<rust_type!($kind)>::ALIGN) + <rust_type!($kind)>::SIZE;)+
                    end.next_multiple_of(Self::ALIGN)
                };

                fn write(&self, out: &mut [u8]) {
                    let mut end: usize = 0;
                    $(
                        let start = end.next_multiple_of(<rust_type!($kind)>::ALIGN);
                        self.$field.write(&mut out[start..]);
                        end = start + <rust_type!($kind)>::SIZE;
                    )+
                    debug_assert!(end <= Self::SIZE);
                }
            }

            $($(
                #[allow(non_upper_case_globals, reason = "it is the kernel's name")]
                pub(crate) const $kernel: Kernel<$name> = Kernel(KernelIndex::$kernel as usize, std::marker::PhantomData);
            )+)?
        )+

        #[allow(non_camel_case_types, reason = "they are the kernels' names")]
        enum KernelIndex { $($($($kernel,)+)?)+ }

        pub(crate) const NAMES: &[&str] = &[$($($(stringify!($kernel),)+)?)+];

        pub(super) fn declarations() -> String {
            let structs = [$((stringify!($name), concat!($(stringify!($kind $(<$item>)? $field), "; "),+), $name::SIZE)),+];
            let declare = |(name, fields, size)| format!("struct {name} {{ {fields}}};\nstatic_assert(sizeof({name}) == {size});\n");
            structs.map(declare).concat()
        }
    };
}

pub(super) use {declare, rust_type};
