//! `derive(Tree)` for mlx-rs, which re-exports it.

use proc_macro2::TokenStream;
use quote::{format_ident, quote, quote_spanned};
use syn::ext::IdentExt;
use syn::spanned::Spanned;
use syn::{Data, DeriveInput, Error, Field, Fields, LitStr, Member, Result, parse_quote};

/// Implements `Tree` for a struct or an enum.
///
/// A field's name, or its number in a tuple, is its step in the path; the only field of a tuple
/// adds no step. An enum's variant is a constant. Each field must be a `Tree`, unless it is marked:
///
/// | Attribute | Effect |
/// |---|---|
/// | `#[tree(rename = "name")]` | Uses another step in the path, which may contain dots. |
/// | `#[tree(flatten)]` | Adds no step to the path. |
/// | `#[tree(buffer)]` | Its arrays are saved and loaded, but never trained. |
/// | `#[tree(constant)]` | It is any `Hash` value, and a compiled function retraces when it changes. |
/// | `#[tree(skip)]` | It is not visited. A compiled function keeps the value that it first saw. |
#[proc_macro_derive(Tree, attributes(tree))]
pub fn derive_tree(input: proc_macro::TokenStream) -> proc_macro::TokenStream {
    expand(&syn::parse_macro_input!(input)).unwrap_or_else(Error::into_compile_error).into()
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Child,
    Flatten,
    Buffer,
    Constant,
    Skip,
}

struct Part<'a> {
    field: &'a Field,
    member: Member,
    name: String,
    role: Role,
    is_transparent: bool,
}

impl<'a> Part<'a> {
    fn parse(field: &'a Field, member: Member, is_only_field: bool) -> Result<Self> {
        let (mut rename, mut role) = (None, None);
        for attribute in field.attrs.iter().filter(|attribute| attribute.path().is_ident("tree")) {
            attribute.parse_nested_meta(|meta| {
                let word = meta.path.get_ident().map(ToString::to_string).unwrap_or_default();
                let chosen = match word.as_str() {
                    "rename" => {
                        rename = Some(meta.value()?.parse::<LitStr>()?.value());
                        return Ok(());
                    }
                    "flatten" => Role::Flatten,
                    "buffer" => Role::Buffer,
                    "constant" => Role::Constant,
                    "skip" => Role::Skip,
                    _ => return Err(meta.error("expected rename, flatten, buffer, constant or skip")),
                };
                match role.replace(chosen) {
                    None => Ok(()),
                    Some(_) => Err(meta.error("choose one of flatten, buffer, constant and skip")),
                }
            })?;
        }
        let is_transparent = is_only_field && field.ident.is_none() && rename.is_none();
        let role = role.unwrap_or(if is_transparent { Role::Flatten } else { Role::Child });
        if rename.is_some() && !matches!(role, Role::Child | Role::Buffer) {
            return Err(Error::new(field.span(), "this field has no step in the path to rename"));
        }
        let name = rename.unwrap_or_else(|| match &member {
            Member::Named(name) => name.unraw().to_string(),
            Member::Unnamed(number) => number.index.to_string(),
        });
        Ok(Self { field, member, name, role, is_transparent })
    }

    /// The statement that visits this part, if there is one, given the variable that holds it.
    fn visit(&self, variable: &syn::Ident, mutable: bool) -> Option<TokenStream> {
        let (name, span) = (&self.name, self.field.ty.span());
        let visitor = quote!(__visitor);
        Some(match (self.role, mutable) {
            (Role::Skip, _) | (Role::Constant, true) => return None,
            (Role::Constant, false) if self.is_transparent => {
                quote_spanned!(span=> #visitor.constant(#variable);)
            }
            (Role::Constant, false) => {
                quote_spanned!(span=> #visitor.named_constant(#name, #variable);)
            }
            (Role::Child, _) => quote_spanned!(span=> #visitor.child(#name, #variable);),
            (Role::Buffer, _) => quote_spanned!(span=> #visitor.buffer(#name, #variable);),
            (Role::Flatten, false) => {
                quote_spanned!(span=> ::mlx_rs::Tree::visit(#variable, #visitor);)
            }
            (Role::Flatten, true) => {
                quote_spanned!(span=> ::mlx_rs::Tree::visit_mut(#variable, #visitor);)
            }
        })
    }
}

/// A struct, or one variant of an enum.
struct Variant<'a> {
    path: TokenStream,
    parts: Vec<Part<'a>>,
}

impl<'a> Variant<'a> {
    fn parse(path: TokenStream, fields: &'a Fields) -> Result<Self> {
        let parse = |(field, member)| Part::parse(field, member, fields.len() == 1);
        let parts: Vec<_> =
            fields.iter().zip(fields.members()).map(parse).collect::<Result<_>>()?;
        let named = || parts.iter().filter(|part| matches!(part.role, Role::Child | Role::Buffer));
        for (index, part) in named().enumerate() {
            if named().take(index).any(|earlier| earlier.name == part.name) {
                let message = format!("two fields have the path `{}`", part.name);
                return Err(Error::new(part.field.span(), message));
            }
        }
        Ok(Self { path, parts })
    }

    fn arm(&self, mutable: bool) -> TokenStream {
        let (mut bindings, mut statements) = (Vec::new(), Vec::new());
        for (index, part) in self.parts.iter().enumerate() {
            let (member, variable) = (&part.member, format_ident!("__part{index}"));
            if let Some(statement) = part.visit(&variable, mutable) {
                bindings.push(quote!(#member: #variable));
                statements.push(statement);
            }
        }
        let path = &self.path;
        quote!(#path { #(#bindings,)* .. } => { #(#statements)* })
    }
}

fn expand(input: &DeriveInput) -> Result<TokenStream> {
    if let Some(attribute) = input.attrs.iter().find(|attribute| attribute.path().is_ident("tree"))
    {
        return Err(Error::new(attribute.span(), "`tree` attributes belong on fields"));
    }
    let variants = match &input.data {
        Data::Struct(data) => vec![Variant::parse(quote!(Self), &data.fields)?],
        Data::Enum(data) if !data.variants.is_empty() => (data.variants.iter())
            .map(|syn::Variant { ident, fields, .. }| Variant::parse(quote!(Self::#ident), fields))
            .collect::<Result<_>>()?,
        _ => return Err(Error::new(input.span(), "a tree is a struct, or an enum with variants")),
    };

    let mut generics = input.generics.clone();
    let parameters: Vec<_> = input.generics.type_params().map(|type_| &type_.ident).collect();
    for Part { field: Field { ty, .. }, role, .. } in variants.iter().flat_map(|v| &v.parts) {
        // Bounds on the field's type would make a recursive type require itself.
        let used = parameters.iter().filter(|parameter| mentions(quote!(#ty), parameter));
        for parameter in used.filter(|_| *role != Role::Skip) {
            generics.make_where_clause().predicates.push(match role {
                Role::Constant => parse_quote!(#parameter: ::core::hash::Hash),
                _ => parse_quote!(#parameter: ::mlx_rs::Tree),
            });
        }
    }

    let name = &input.ident;
    let (impl_generics, type_generics, where_clause) = generics.split_for_impl();
    let tag = matches!(input.data, Data::Enum(_))
        .then(|| quote!(__visitor.constant(&::core::mem::discriminant(self));));
    // Only a type without parameters is sure to be `Any`.
    let node = input.generics.params.is_empty().then(|| quote!(__visitor.node(self);));
    let arms = variants.iter().map(|variant| variant.arm(false));
    let mutable_arms = variants.iter().map(|variant| variant.arm(true));
    Ok(quote! {
        #[automatically_derived]
        impl #impl_generics ::mlx_rs::Tree for #name #type_generics #where_clause {
            fn visit(&self, __visitor: &mut ::mlx_rs::tree::Visitor<'_>) {
                #node
                #tag
                match self { #(#arms)* }
            }

            fn visit_mut(&mut self, __visitor: &mut ::mlx_rs::tree::VisitorMut<'_>) {
                #node
                match self { #(#mutable_arms)* }
            }
        }
    })
}

fn mentions(tokens: TokenStream, name: &syn::Ident) -> bool {
    tokens.into_iter().any(|token| match token {
        proc_macro2::TokenTree::Ident(word) => word == *name,
        proc_macro2::TokenTree::Group(group) => mentions(group.stream(), name),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mistakes_are_named() {
        let cases: [(DeriveInput, &str); 5] = [
            (parse_quote! { struct S { #[tree(hide)] a: A } }, "expected rename"),
            (parse_quote! { struct S { #[tree(skip, buffer)] a: A } }, "choose one"),
            (parse_quote! { struct S { #[tree(rename = "b")] a: A, b: A } }, "the path `b`"),
            (parse_quote! { #[tree(skip)] struct S; }, "belong on fields"),
            (parse_quote! { union U { a: A } }, "a struct, or an enum"),
        ];
        for (input, expected) in cases {
            let message = expand(&input).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
