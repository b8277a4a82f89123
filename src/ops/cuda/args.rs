//! What the kernels' argument structs are made of. Pointers are `u64`.

use super::DeviceView;

/// Defines the twin of a struct in kernels/, which has the same name and fields, and a test that nvcc lays it out alike.
macro_rules! kernel_struct {
    ($(#[$meta:meta])* $vis:vis struct $name:ident { $($field_vis:vis $field:ident: $type:ty),* $(,)? }) => {
        $(#[$meta])*
        #[repr(C)]
        $vis struct $name { $($field_vis $field: $type),* }

        #[cfg(test)]
        #[test]
        #[allow(non_snake_case)]
        #[ignore = "needs the repository and its CUDA toolkit"]
        fn $name() {
            let fields = [$($crate::cuda::args::layout::Field {
                name: stringify!($field),
                rust_type: stringify!($type),
                offset: std::mem::offset_of!($name, $field),
                size: size_of::<$type>(),
            }),*];
            $crate::cuda::args::layout::check(stringify!($name), size_of::<$name>(), &fields).unwrap();
        }
    };
}
pub(crate) use kernel_struct;

kernel_struct! {
    #[derive(Clone, Copy, Default)]
    pub(crate) struct Array {
        data: u64,
        bytes: usize,
        pitch: usize,
        dtype: u32,
        size: u32,
    }
}

impl From<DeviceView<'_>> for Array {
    fn from(view: DeviceView) -> Self {
        let (dtype, size) = (view.dtype as u32, view.dtype.size() as u32);
        Self { data: view.memory.address, bytes: view.memory.len, pitch: view.pitch, dtype, size }
    }
}

kernel_struct! {
    #[derive(Clone, Copy)]
    pub(crate) struct Mask {
        data: u64,
        bytes: usize,
        pitch: usize,
        dtype: u32,
        size: u32,
        one: u64,
        sign: u64,
    }
}

/// No mask. The kernels then take `one` for every token's mask value, so it must not be 0.
impl Default for Mask {
    fn default() -> Self {
        Self { data: 0, bytes: 0, pitch: 0, dtype: 0, size: 0, one: 1, sign: 0 }
    }
}

impl From<DeviceView<'_>> for Mask {
    fn from(view: DeviceView) -> Self {
        let Array { data, bytes, pitch, dtype, size } = view.into();
        let (one, sign) = view.dtype.mask_bits();
        Self { data, bytes, pitch, dtype, size, one, sign }
    }
}

#[cfg(test)]
pub(crate) mod layout {
    use std::process::Command;

    pub struct Field {
        pub name: &'static str,
        pub rust_type: &'static str,
        pub offset: usize,
        pub size: usize,
    }

    /// Has nvcc compile the kernels' sources with an assertion for each field. The error is what it printed.
    pub fn check(name: &str, size: usize, fields: &[Field]) -> Result<(), String> {
        // Entry points become functions that nothing calls, so no code is made for them.
        let mut source = format!(
            "#include <type_traits>\n#include <common.cuh>\n#undef KERNEL\n\
             #define KERNEL(name, threads, blocks, Args) INLINE void name(const Args args)\n\
             #include <kernels.cu>\nstatic_assert(sizeof({name}) == {size});\n"
        );
        for Field { name: field, rust_type, offset, size } in fields {
            let is_float = matches!(*rust_type, "f32" | "f64");
            source += &format!(
                "static_assert(offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size} && \
                 std::is_floating_point_v<decltype({name}::{field})> == {is_float}, \"{field} differs\");\n"
            );
        }
        let folder = tempfile::tempdir().unwrap();
        let (input, output) = (folder.path().join("layout.cu"), folder.path().join("layout.ptx"));
        std::fs::write(&input, source).unwrap();
        let mut nvcc = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/with-toolkit"));
        nvcc.args(["nvcc", "-ptx", "-std=c++17", "-arch=compute_80", "-w"]);
        let ran = nvcc.arg(concat!("-I", env!("CARGO_MANIFEST_DIR"), "/kernels")).arg(input).arg("-o").arg(output);
        let ran = ran.output().unwrap();
        if ran.status.success() { Ok(()) } else { Err(String::from_utf8_lossy(&ran.stderr).into_owned()) }
    }

    #[test]
    #[ignore = "needs the repository and its CUDA toolkit"]
    fn a_field_in_the_wrong_place_is_noticed() {
        let misplaced = Field { name: "pitch", rust_type: "usize", offset: 8, size: 8 };
        let printed = check("Array", 32, &[misplaced]).unwrap_err();
        assert!(printed.contains("pitch differs"), "{printed}");
    }
}
