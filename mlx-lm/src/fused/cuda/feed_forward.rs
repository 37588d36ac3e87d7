//! A gated feed-forward layer, or a mixture of them.

use mlx_rs::cuda::{Buffer, Gate, Grid, Input, Matrix, Program, Source, Sources, arguments};
use mlx_rs::nn::Activation;
use mlx_rs::{Dtype, Result};

use super::Format;
use super::norm::{Output, Sum};
use crate::layers::recipe::{self, FeedForwardRecipe, MixtureRecipe};

/// The router keeps each choice in a lane of one warp.
const MAX_CHOSEN: i32 = 32;

static ROUTER: Source = Source { name: "router", text: include_str!("router.cuh") };

pub(super) enum FeedForward<'a> {
    Dense(Gated<'a>),
    Sparse(Box<Mixture<'a>>),
}

pub(super) struct Gated<'a> {
    gate_and_up: [Matrix<'a>; 2],
    down: Matrix<'a>,
    activation: Gate,
}

pub(super) struct Mixture<'a> {
    router: Matrix<'a>,
    experts: Gated<'a>,
    top_k: i32,
    normalizes: bool,
    shared: Option<(Gated<'a>, Matrix<'a>)>,
}

impl<'a> FeedForward<'a> {
    pub fn new(recipe: FeedForwardRecipe<'a>, format: Format) -> Option<Self> {
        Some(match recipe {
            FeedForwardRecipe::Dense(gated) => Self::Dense(Gated::new(gated, format, None)?),
            FeedForwardRecipe::Sparse(mixture) => {
                Self::Sparse(Mixture::new(mixture, format)?.into())
            }
        })
    }

    pub fn record(&self, program: &mut Program, input: Input) -> Result<Output<'_>> {
        match self {
            Self::Dense(gated) => Ok(Output::Product(&gated.down, gated.expand(program, input)?)),
            Self::Sparse(mixture) => mixture.record(program, input).map(Output::Mixture),
        }
    }
}

impl<'a> Gated<'a> {
    fn new(recipe: recipe::Gated<'a>, format: Format, experts: Option<i32>) -> Option<Self> {
        let recipe::Gated { gate, up, down, activation } = recipe;
        let activation = match activation {
            Activation::Silu => Gate::Silu,
            Activation::GeluApprox => Gate::GeluApprox,
            _ => return None,
        };
        let (gate, up) = (format.stack(gate, format.hidden)?, format.stack(up, format.hidden)?);
        let down = format.stack(down, gate.rows())?;
        let fits = [up.rows(), down.rows()] == [gate.rows(), format.hidden]
            && [gate, up, down].iter().all(|matrix| matrix.experts() == experts);
        fits.then_some(Self { gate_and_up: [gate, up], down, activation })
    }

    /// The input of `down`.
    fn expand(&self, program: &mut Program, input: Input) -> Result<Input> {
        let x = program.gated_product(&self.gate_and_up, self.activation, input)?;
        let routes = input.routes.map(|(routes, _)| (routes, Sources::Shared(1)));
        Ok(Input { routes, ..Input::new(x, input.tokens) })
    }

    fn record(&self, program: &mut Program, input: Input) -> Result<Buffer> {
        let expanded = self.expand(program, input)?;
        program.project(&self.down, expanded)
    }
}

impl<'a> Mixture<'a> {
    fn new(recipe: MixtureRecipe<'a>, format: Format) -> Option<Self> {
        let MixtureRecipe { router, experts, top_k, normalizes, shared } = recipe;
        let router = format.matrix(router, format.hidden)?;
        let experts = Gated::new(experts, format, Some(router.rows()))?;
        let shared = match shared {
            Some((expert, gate)) => {
                let gate = format.matrix(gate, format.hidden).filter(|gate| gate.rows() == 1)?;
                Some((Gated::new(expert, format, None)?, gate))
            }
            None => None,
        };
        let fits = (1..=MAX_CHOSEN.min(router.rows())).contains(&top_k);
        fits.then_some(Self { router, experts, top_k, normalizes, shared })
    }

    fn record(&self, program: &mut Program, input: Input) -> Result<Sum> {
        let (count, copies, tokens) = (self.router.rows(), self.top_k, input.tokens * self.top_k);
        let logits = program.project(&self.router, input)?;
        let chosen = program.scratch_of(&[tokens], Dtype::Uint32);
        let weights = program.scratch_of(&[tokens], Dtype::Float32);
        program.launch(
            &ROUTER,
            &[("EXPERTS", count), ("CHOSEN", copies), ("NORMALIZES", self.normalizes.into())],
            Grid([input.tokens, 1, 1], 32, 0),
            &arguments![logits, chosen, weights],
        )?;
        let routes = Some((program.routes(chosen, count, tokens)?, Sources::Shared(copies)));
        let values = self.experts.record(program, Input { tokens, routes, ..input })?;
        let shared = match &self.shared {
            Some((expert, gate)) => [expert.record(program, input)?, program.project(gate, input)?],
            None => [Buffer::NULL; 2],
        };
        Ok(Sum { values, copies, weights, shared })
    }
}
