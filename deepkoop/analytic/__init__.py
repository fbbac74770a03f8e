"""Eigenfunctions, conjugacies and rectification from known equations."""

from deepkoop.analytic.characteristics import TransverseSet as TransverseSet
from deepkoop.analytic.conjugacy import Conjugacy as Conjugacy
from deepkoop.analytic.eigenfunction import Eigenfunction as Eigenfunction
from deepkoop.analytic.eigenfunction import EigenfunctionCheck as EigenfunctionCheck
from deepkoop.analytic.equilibria import Equilibrium as Equilibrium
from deepkoop.analytic.generator import Generator as Generator
from deepkoop.analytic.level_sets import LevelSet as LevelSet
