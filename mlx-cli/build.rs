//! Lets the command find a prebuilt MLX at run time, and say how MLX was built.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    if let Ok(arguments) = std::env::var("DEP_MLX_LINK_ARGS") {
        arguments.split('\t').for_each(|argument| println!("cargo::rustc-link-arg={argument}"));
    }
    println!("cargo::rustc-env=MLX_BUILD={}", std::env::var("DEP_MLX_BUILD").unwrap_or_default());
}
